"""Lists the few tokens of a long row among which top-p's cut lies, and sums the mass above them.

A second pass over the row lists each piece's tokens in the bracket, and adds their masses to the row's bins. Those are
integers, so the order of the atomics changes nothing. Then each list is thinned to the bin that holds the cut.
"""

from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, await_inputs, load, loop_bound, registers, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.bracket import BINS, load_bounds
from nnkit.kernels.triton.selection.cuts import mass, tempered
from nnkit.kernels.triton.selection.summary import Summary, piece_warps
from nnkit.kernels.triton.tiles import FUSING, overlapped

# A piece's tallies. The first three are of the bracket, and the rest of the cut's bin.
ABOVE, WITHIN, LISTED, ABOVE_BIN, LEFT, LEAST, MOST, TALLIES = map(tl.constexpr, range(8))


class Listing(NamedTuple):
    """`tallies` is [rows, TALLIES, pieces]. `listed` has each piece's tokens' logits, from its first column on."""

    bounds: Tensor | None = None
    tallies: Tensor | None = None
    listed: Tensor | None = None


@triton.jit
def kept_mass(logit: tl.tensor, shape: tl.tuple, lowest: tl.tensor) -> tl.tensor:
    """0 where min-p drops the token."""
    return tl.where(tempered(logit, shape) >= lowest, mass(logit, shape), 0.0)


@triton.jit
def _bin_of(logit: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """It never falls as the logit rises. A bracket without a finite width has one bin."""
    place = (logit - low) * (BINS / (high - low))
    return tl.where(place > 0, tl.minimum(place, BINS - 1), 0.0).to(tl.int32)


@jit_kernel(do_not_specialize=["pieces"])
def _list_bracket(
    logits_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    bins_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    width: int,
    stride: tl.int64,
    pieces: int,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs()
    # Backwards, since the first pass left its last rows in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row, piece = (program // pieces).to(tl.int64), program % pieces
    low, high, best, coldness, lowest, _ = load_bounds(bounds_ptr, row)
    if best == -float("inf"):
        return
    logits = ()
    for first in tl.static_range(0, COLUMNS, 4 * LANES):
        column = piece * COLUMNS + first + tl.arange(0, 4 * LANES)[None, :]
        logits += registers(tl.load(logits_ptr + row * stride + column, column < width, other=-float("inf")), 4)
    above, count = tl.zeros((1, LANES), tl.float32), tl.zeros((1, LANES), tl.int32)
    for i in tl.static_range(len(logits)):
        logit = logits[i].to(tl.float32)
        above = tl.where(logit > high, above + kept_mass(logit, (best, coldness), lowest), above)
        count += ((logit >= low) & (logit <= high)).to(tl.int32)
    # Each thread lists its own tokens in a row, which takes one scan in place of one for every token.
    listed_ptr += program.to(tl.int64) * COLUMNS
    slot, total = tl.cumsum(count, 1) - count, tl.sum(count)
    for i in tl.static_range(len(logits)):
        is_within = (logits[i].to(tl.float32) >= low) & (logits[i].to(tl.float32) <= high)
        tl.store(listed_ptr + slot, logits[i], is_within)
        slot += is_within.to(tl.int32)
    at = tallies_ptr + row * TALLIES * pieces + piece
    tl.store(at + ABOVE * pieces, tl.sum(above))
    tl.store(at + LISTED * pieces, total.to(tl.float32))

    # Other threads read the list.
    tl.debug_barrier()
    within = tl.zeros((LANES,), tl.float32)
    for step in range(loop_bound(tl.cdiv(total, LANES))):
        place = step * LANES + tl.arange(0, LANES)
        listed = load(listed_ptr + place, place < total)
        weight = tl.where(place < total, kept_mass(listed, (best, coldness), lowest), 0.0)
        # The 1 tells a bin with tokens from an empty one.
        bin_ptr = bins_ptr + row * BINS + _bin_of(listed, low, high)
        tl.atomic_add(bin_ptr, (weight * 2.0**40).to(tl.int64) + 1, place < total, sem="relaxed")
        within += weight
    tl.store(at + WITHIN * pieces, tl.sum(within))


@jit_kernel(do_not_specialize=["pieces"])
def _thin_lists(
    bounds_ptr: tl.tensor,
    bins_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    pieces: int,
    LANES: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs()
    row, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    low, high, best, coldness, lowest, wanted = load_bounds(bounds_ptr, row)
    at, each = tallies_ptr + row * TALLIES * pieces, tl.arange(0, PIECES)
    aboves, bins = load(at + ABOVE * pieces + each, each < pieces), tl.load(bins_ptr + row * BINS + tl.arange(0, BINS))
    first_above, total = tl.load(at + ABOVE * pieces + piece), tl.load(at + LISTED * pieces + piece).to(tl.int32)
    if best == -float("inf"):
        return
    # The highest bin from which the mass upwards is enough. It is never an empty one, whatever rounding does.
    whole = tl.sum(bins)
    lacking = tl.maximum(tl.minimum(((wanted - tl.sum(aboves)) * 2.0**40).to(tl.int64), whole), 1)
    chosen = tl.sum((tl.cumsum(bins) <= whole - lacking).to(tl.int32))

    listed_ptr += tl.program_id(0).to(tl.int64) * COLUMNS
    above, left = tl.zeros((LANES,), tl.float32), 0
    least, most = above + float("inf"), above - float("inf")
    for step in range(loop_bound(tl.cdiv(total, LANES))):
        place = step * LANES + tl.arange(0, LANES)
        logit = load(listed_ptr + place, place < total)
        own = tl.where(place < total, _bin_of(logit, low, high), -1)
        above += tl.where(own > chosen, kept_mass(logit, (best, coldness), lowest), 0.0)
        stays = own == chosen
        least, most = tl.where(stays, tl.minimum(least, logit), least), tl.where(stays, tl.maximum(most, logit), most)
        # A token moves to a place that this scan has already read.
        store(listed_ptr + left - 1 + tl.cumsum(stays.to(tl.int32)), logit, stays)
        left += tl.sum(stays.to(tl.int32))
    tl.store(at + ABOVE_BIN * pieces + piece, first_above + tl.sum(above))
    tl.store(at + LEFT * pieces + piece, tl.cast(left, tl.float32))
    tl.store(at + LEAST * pieces + piece, tl.min(least))
    tl.store(at + MOST * pieces + piece, tl.max(most))


def list_near_cut(rows: Tensor, summary: Summary, bounds: Tensor, bins: Tensor) -> Listing:
    (count, width), pieces, columns = rows.shape, summary.pieces.shape[2], summary.columns
    tallies, listed = bounds.new_empty(count, TALLIES.value, pieces), rows.new_empty(count, pieces * columns)
    pointers, grid, warps = (bounds, bins, tallies, listed), (count * pieces,), piece_warps(columns)
    # The interpreter's time goes by steps, whatever their size.
    sizes = (width, rows.stride(0), pieces, columns // 8 if INTERPRETED else 32 * warps, columns)
    _list_bracket[grid](rows, *pointers, *sizes, num_warps=warps, **FUSING, **overlapped(rows.device))
    options = {"num_warps": 1, **summary.constants(), **overlapped(rows.device)}
    _thin_lists[grid](*pointers, pieces, 256 if INTERPRETED else 32, **options)
    return Listing(bounds, tallies, listed)
