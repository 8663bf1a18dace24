"""Brackets top-p's cut of a long row from a sample of it. Then one pass lists the tokens within the bracket.

Masses here are in units of the mass that top-p drops, so the cut is where those of the lowest tokens add up to 1.
A wrong bracket costs only time: the draw notices, and searches the whole row.
"""

from typing import NamedTuple

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, await_inputs, narrow, registers
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.cuts import mass, tempered
from nnkit.kernels.triton.selection.request import Request, shares_of, top_k_of
from nnkit.kernels.triton.selection.summary import Summary, load_piece, load_summary, piece_warps
from nnkit.kernels.triton.tiles import FUSING, overlapped

# The bracket's margin on each side, in standard deviations of the sample's estimate.
_MARGIN = tl.constexpr(4.0)
_BINS, _WARPS = 128, 16


class Listing(NamedTuple):
    """`bounds` [rows, 5] has the bracket's ends, the best logit, 1/temperature and min-p's lowest tempered logit.

    `tallies` [rows, 3, pieces] has each piece's mass above the bracket, and its mass and count within it.
    `listed` has those tokens' logits, from the piece's first column on. `joined` has room for a quarter of a row.
    """

    bounds: Tensor | None = None
    tallies: Tensor | None = None
    listed: Tensor | None = None
    joined: Tensor | None = None


@jit_kernel(do_not_specialize=["most", "pieces"])
def _bracket(
    pieces_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
    most: int,
    temperature: float,
    top_p: float,
    min_p: float,
    bounds_ptr: tl.tensor,
    width: int,
    pieces: int,
    SPACING: tl.constexpr,
    BINS: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = samples_ptr.dtype.element_ty
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    top_k, pointers = top_k_of(top_ks_ptr, most, width, row), (temperatures_ptr, top_ps_ptr, min_ps_ptr)
    heat, share, lowest, _ = shares_of(pointers, (temperature, top_p, min_p), top_k, row)
    samples = pieces * (COLUMNS // SPACING)
    sample = load_piece(samples_ptr + row * samples, tl.arange(0, PIECES * COLUMNS // SPACING), samples)
    shape, _, masses = load_summary(pieces_ptr, row, pieces, tl.div_rn(1.0, heat), False, PIECES)
    best, limited = shape[0], (share < 1) & (heat > 0) & (shape[0] > -float("inf"))
    dropped = tl.where(limited, (1 - share) * tl.sum(masses), 1.0)

    # The bins are even in the logarithm, from a mass of 1/width, below which no cut can lie, up to 1/16.
    spread = tl.log(tl.full((), width, tl.float32))
    start, step = tl.log(dropped) - spread, (spread - 2.77) / (BINS - 1)
    place = (tempered(sample, shape) - start) * (1 / step)
    binned = tl.minimum(tl.maximum(place, -1.0), BINS - 1).to(tl.int32)
    counts = tl.histogram(tl.where(place >= 0, binned, BINS - 1), BINS)
    beneath = tl.sum(tl.where(place < 0, mass(sample, shape), 0.0)) / dropped
    edge = (tl.arange(0, BINS) + 1) * step - spread
    estimate = SPACING * (beneath + tl.cumsum(counts * tl.exp(edge - step / 2)))
    # No token below an edge outweighs it, so this bounds the estimate's variance. The margins are Bernstein's.
    variance = SPACING * tl.exp(edge)
    margin, is_real = _MARGIN * tl.sqrt(variance), tl.arange(0, BINS) < BINS - 1
    low = tl.max(tl.where(is_real & (estimate + margin <= 1), edge, -spread))
    is_past = is_real & (estimate >= 1 + margin + _MARGIN * _MARGIN / 3 * variance)
    high = tl.min(tl.where(is_past, edge, float("inf")))

    # As logits, of which the best needs no margin.
    low, high = tl.minimum(low + tl.log(dropped), 0.0), tl.minimum(high + tl.log(dropped), 0.0)
    low = narrow(tl.where(best < float("inf"), best + low * heat, best), DTYPE).to(tl.float32)
    high = narrow(tl.where(best < float("inf"), best + high * heat, best), DTYPE).to(tl.float32)
    at = bounds_ptr + row * 5
    # Without top-p the bracket is empty, and every token lies above it.
    tl.store(at, tl.where(limited, low, float("inf")))
    tl.store(at + 1, tl.where(limited, high, -float("inf")))
    # A best of -inf spares a row the second pass.
    tl.store(at + 2, tl.where((top_k == width) & (heat > 0), best, -float("inf")))
    tl.store(at + 3, shape[1])
    tl.store(at + 4, lowest)


@jit_kernel(do_not_specialize=["pieces"])
def _list_bracket(
    logits_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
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
    at = bounds_ptr + row * 5
    low, high, best, coldness, lowest = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)
    if best == -float("inf"):
        return
    logits = ()
    for first in tl.static_range(0, COLUMNS, 4 * LANES):
        column = piece * COLUMNS + first + tl.arange(0, 4 * LANES)[None, :]
        logits += registers(tl.load(logits_ptr + row * stride + column, column < width, other=-float("inf")), 4)
    # Each thread lists its own tokens in a row, which takes one scan in place of one for every token.
    above, within, count = (
        tl.zeros((1, LANES), tl.float32),
        tl.zeros((1, LANES), tl.float32),
        tl.zeros((1, LANES), tl.int32),
    )
    for i in tl.static_range(len(logits)):
        logit = logits[i].to(tl.float32)
        weight = tl.where(tempered(logit, (best, coldness)) >= lowest, mass(logit, (best, coldness)), 0.0)
        above = tl.where(logit > high, above + weight, above)
        within = tl.where((logit >= low) & (logit <= high), within + weight, within)
        count += ((logit >= low) & (logit <= high)).to(tl.int32)
    listed_ptr += program.to(tl.int64) * COLUMNS
    slot = tl.cumsum(count, 1) - count
    for i in tl.static_range(len(logits)):
        is_within = (logits[i].to(tl.float32) >= low) & (logits[i].to(tl.float32) <= high)
        tl.store(listed_ptr + slot, logits[i], is_within)
        slot += is_within.to(tl.int32)
    at = tallies_ptr + row * 3 * pieces + piece
    tl.store(at, tl.sum(above))
    tl.store(at + pieces, tl.sum(within))
    tl.store(at + 2 * pieces, tl.sum(count).to(tl.float32))


def list_bracket(rows: Tensor, request: Request, summary: Summary) -> Listing:
    (count, width), pieces, overlap = rows.shape, summary.pieces.shape[2], overlapped(rows.device)
    bounds, tallies = summary.pieces.new_empty(count, 5), summary.pieces.new_empty(summary.pieces.shape)
    listed = rows.new_empty(count, pieces * summary.columns)
    options = {"num_warps": _WARPS, **summary.constants(), **overlap}
    _bracket[(count,)](
        summary.pieces, summary.samples, *request, bounds, width, pieces, summary.spacing, _BINS, **options
    )
    warps = piece_warps(summary.columns)
    options = {"num_warps": warps, **FUSING, **overlap}
    # The interpreter's time goes by steps, whatever their size.
    sizes = (width, rows.stride(0), pieces, summary.columns // 8 if INTERPRETED else 32 * warps, summary.columns)
    _list_bracket[(count * pieces,)](rows, bounds, tallies, listed, *sizes, **options)
    return Listing(bounds, tallies, listed, rows.new_empty(count, pieces * summary.columns // 4))
