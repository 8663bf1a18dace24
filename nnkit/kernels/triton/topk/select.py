"""The exact top-k of as many candidates as one program's registers hold, written in the order of their indices.

The candidates are a row's whole window, or the groups of it that an earlier selection listed.
"""

from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import loop_bound, narrow, own_rows
from nnkit.kernels.triton.launch import ASSERTING, cdiv, power_of_two, rows_per_program
from nnkit.kernels.triton.topk.planes import count_bits, largest, low_bits, ordered, to_planes
from nnkit.kernels.triton.topk.window import Rows, last_vector, load_vectors, open_window, row_range

CAPACITY = 32768
# A word for each thread of a warp. The interpreter has no warps to fill.
_FEWEST = 32 if triton.knobs.runtime.interpret else 1024
# Warps for each number of candidates, of 2 bytes and of 4.
WARPS = {1024: (1, 1), 2048: (1, 2), 4096: (2, 4), 8192: (4, 8), 16384: (8, 8), 32768: (8, 16)}


class Outputs(NamedTuple):
    """Where a selection goes, each [R, k]. `positions` has no offset, and -1 for a fill."""

    indices: Tensor
    values: Tensor | None = None
    positions: Tensor | None = None
    offset: Tensor | None = None
    index_fill: int = 0
    value_fill: float = -float("inf")


@triton.jit
def _piece_starts(
    groups_ptr: tl.tensor, row: tl.tensor, k: int, stop: tl.tensor, GROUP: tl.constexpr, WORDS: tl.constexpr
) -> tl.tuple:
    """A word is one or more pieces of neighbours. This is the first place [ROWS, WORDS] of each."""
    first = tl.broadcast_to(tl.arange(0, WORDS)[None, :] * 32, (row.shape[0], WORDS))
    if groups_ptr is None:
        starts = (first,)
    else:
        starts = ()
        for within in tl.static_range(0, 32, GROUP):
            slot = (first + within) // GROUP
            group = tl.load(groups_ptr + row * k + slot, slot < k, other=0)
            starts += (tl.where(slot < k, group * GROUP + (first + within) % GROUP, stop),)
    return starts


@triton.jit
def _load_candidates(window: tl.tuple, starts: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    """The planes of the pieces at `starts`, and the set of those places that are entries."""
    PIECE: tl.constexpr = 32 // len(starts)
    _, lead, stop = window
    last, words, entries = last_vector(window, BITS), (), tl.zeros_like(starts[0])
    for piece in tl.static_range(len(starts)):
        start = starts[piece]
        for within in tl.static_range(0, PIECE, 128 // BITS):
            words += load_vectors(window, last, start + within, BITS)
        entries |= (low_bits(stop - start, PIECE) ^ low_bits(lead - start, PIECE)) << piece * PIECE
    return to_planes(words), entries


@triton.jit
def _place_of(bit: tl.tensor, starts: tl.tuple) -> tl.tensor:
    PIECE: tl.constexpr = 32 // len(starts)
    start = starts[0]
    for piece in tl.static_range(1, len(starts)):
        start = tl.where(bit >= piece * PIECE, starts[piece] - piece * PIECE, start)
    return start + bit


@triton.jit(do_not_specialize=["shift", "stride", "length", "rows", "index_fill", "k"])
def _select(
    input_ptr: tl.tensor,
    shift: int,
    stride: int,
    length: int,
    rows: int,
    begin_ptr: tl.tensor,
    end_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    index_fill: int,
    value_fill: float,
    k: int,
    GROUP: tl.constexpr,
    NAN: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    row, exists = own_rows(rows, ROWS)
    begin, end = row_range(begin_ptr, end_ptr, row, length)
    window = open_window(input_ptr, shift + row * stride, begin, end)
    starts = _piece_starts(groups_ptr, row, k, window[2], GROUP, WORDS)
    planes, entries = _load_candidates(window, starts, DTYPE.primitive_bitwidth)
    keys, nan = ordered(planes, DTYPE.fp_mantissa_width)

    has_nan = tl.zeros_like(exists)
    if NAN == "skip":
        entries &= nan ^ -1
    elif NAN != "highest":
        has_nan = tl.max((nan & entries != 0).to(tl.int32), 1, keep_dims=True) > 0
        if NAN == "abort":
            tl.device_assert(has_nan == 0, "input: expected no NaN between begin and end")
        entries = tl.where(has_nan, 0, entries)
    chosen, slot = largest(keys, tl.where(exists, entries, 0), k)

    offset = 0
    if offset_ptr is not None:
        offset = tl.load(offset_ptr + row).to(tl.int64)
        if indices_ptr.dtype.element_ty == tl.int32:
            fits = (offset >= -(2**31)) & (offset <= 2**31 - end.to(tl.int64))
            tl.device_assert(fits, "output_idx_offset: expected offsets that keep the indices within int32")
    counts = count_bits(chosen)
    filled = tl.sum(counts, 1, keep_dims=True)
    for _ in range(loop_bound(tl.max(tl.max(counts, 1), 0))):
        rest = chosen & (chosen - 1)
        place = _place_of(count_bits((chosen - 1) ^ rest), starts)
        position = place + (begin - window[1])
        tl.store(indices_ptr + row * k + slot, position + offset, chosen != 0)
        if values_ptr is not None:
            tl.store(values_ptr + row * k + slot, tl.load(window[0] + place, chosen != 0), chosen != 0)
        if positions_ptr is not None:
            tl.store(positions_ptr + row * k + slot, position, chosen != 0)
        chosen, slot = rest, slot + 1

    for step in range(loop_bound(tl.cdiv(k - tl.min(tl.where(exists, filled, k)), WORDS))):
        slot = filled + step * WORDS + tl.arange(0, WORDS)[None, :]
        empty = exists & (slot < k)
        tl.store(indices_ptr + row * k + slot, tl.where(has_nan & (slot == 0), 0x3F3F3F3F, index_fill), empty)
        if values_ptr is not None:
            tl.store(values_ptr + row * k + slot, narrow(tl.full(slot.shape, value_fill, tl.float32), DTYPE), empty)
        if positions_ptr is not None:
            tl.store(positions_ptr + row * k + slot, -1, empty)


def select(
    rows: Rows,
    begin: Tensor | None,
    end: Tensor | None,
    groups: Tensor | None,
    group: int,
    nan: str,
    outputs: Outputs,
) -> None:
    """Select from the rows, or from their `groups` [R, k] of `group` places each.

    `nan` is "abort", "mark", "skip" (a NaN is no entry) or "highest".
    """
    k = outputs.indices.shape[-1]
    candidates = max(power_of_two(rows.places if groups is None else k * group), _FEWEST)
    together = rows_per_program(rows.height, candidates // 8)
    warps = WARPS[max(candidates, 1024)][rows.base.element_size() // 4]
    _select[(cdiv(rows.height, together),)](
        *rows, begin, end, groups, *outputs, k, group, nan, together, candidates // 32, num_warps=warps, **ASSERTING
    )
