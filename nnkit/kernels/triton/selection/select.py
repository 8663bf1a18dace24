"""The kernel that selects, and writes its choice in the order of the indices."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, loop_bound, narrow, own_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.candidates import choose, piece_starts, pop_first
from nnkit.kernels.triton.selection.planes import count_bits
from nnkit.kernels.triton.selection.window import Rows, open_window, row_range
from nnkit.kernels.triton.tiles import ASSERTING, FUSING, cdiv, overlapped, power_of_two, rows_per_program

CAPACITY = 32768
# Warps for each number of candidates, of 2 bytes and of 4.
_WARPS = {2048: (2, 2), 4096: (2, 2), 8192: (4, 4), 16384: (8, 8), 32768: (8, 16)}


class Groups(NamedTuple):
    """Each row's k best groups of `size` places. Given `maxima`, the kernel first lists them itself."""

    listed: Tensor | None = None
    size: int = 0
    maxima: Rows | None = None


class Outputs(NamedTuple):
    """Where a selection goes, each [R, k]. `positions` has no offset, and -1 for a fill."""

    indices: Tensor
    values: Tensor | None = None
    positions: Tensor | None = None
    offset: Tensor | None = None
    index_fill: int = 0
    value_fill: float = -float("inf")


@triton.jit
def _list_best_groups(
    maxima_ptr: tl.tensor,
    eights: int,
    groups_ptr: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    k: int,
    WORDS: tl.constexpr,
) -> None:
    zero = tl.zeros(row.shape, tl.int32)
    window = (maxima_ptr + row * eights * 8, zero, zero + eights * 8)
    starts = piece_starts(None, row, k, window[2], 0, WORDS)
    chosen, slot, _ = choose(window, starts, exists, k, "highest")
    for _step in range(loop_bound(tl.max(count_bits(chosen)))):
        group, rest = pop_first(chosen, starts)
        tl.store(groups_ptr + row * k + slot, group, chosen != 0)
        chosen, slot = rest, slot + 1
    # Other threads read the list.
    tl.debug_barrier()


@triton.jit
def _write_entries(
    indices_ptr: tl.tensor,
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    target: tl.tensor,
    window: tl.tuple,
    place: tl.tensor,
    begin: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
) -> None:
    position = place + (begin - window[1])
    tl.store(indices_ptr + target, position + offset, mask)
    if values_ptr is not None:
        tl.store(values_ptr + target, tl.load(window[0] + place, mask), mask)
    if positions_ptr is not None:
        tl.store(positions_ptr + target, position, mask)


@jit_kernel(do_not_specialize=["shift", "stride", "length", "rows", "eights", "index_fill", "k"])
def _select(
    input_ptr: tl.tensor,
    shift: int,
    stride: tl.int64,
    length: int,
    rows: int,
    begin_ptr: tl.tensor,
    end_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    eights: int,
    indices_ptr: tl.tensor,
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    index_fill: tl.int64,
    value_fill: float,
    k: int,
    GROUP: tl.constexpr,
    NAN: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    MAXIMA_WORDS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    await_inputs()
    row, exists = own_rows(rows, ROWS)
    if maxima_ptr is not None:
        _list_best_groups(maxima_ptr, eights, groups_ptr, row, exists, k, MAXIMA_WORDS)
    begin, end = row_range(begin_ptr, end_ptr, row, length)
    window = open_window(input_ptr, shift + row * stride, begin, end)
    starts = piece_starts(groups_ptr, row, k, window[2], GROUP, WORDS)
    picked, slot, has_nan = choose(window, starts, exists, k, NAN)

    offset = 0
    if offset_ptr is not None:
        offset = tl.load(offset_ptr + row).to(tl.int64)
        if indices_ptr.dtype.element_ty == tl.int32:
            fits = (offset >= -(2**31)) & (offset <= 2**31 - end.to(tl.int64))
            tl.device_assert(fits, "output_idx_offset: expected offsets that keep the indices within int32")
    # A row of at most k entries is copied below, where neighbouring threads write neighbouring slots.
    whole = (end - begin <= k) & (NAN != "skip")
    chosen = tl.where(whole, 0, picked)
    for _ in range(loop_bound(tl.max(count_bits(chosen)))):
        place, rest = pop_first(chosen, starts)
        _write_entries(
            indices_ptr, values_ptr, positions_ptr, row * k + slot, window, place, begin, offset, chosen != 0
        )
        chosen, slot = rest, slot + 1

    filled = tl.sum(count_bits(picked), 1, keep_dims=True) if NAN == "skip" else tl.minimum(end - begin, k)
    filled = tl.where(has_nan, 0, filled)
    done = tl.where(exists, tl.where(whole, 0, filled), k)
    for step in range(loop_bound(tl.cdiv(k - tl.min(done), WORDS))):
        slot = done + step * WORDS + tl.arange(0, WORDS)[None, :]
        if NAN != "skip":
            target, place = row * k + slot, window[1] + slot
            _write_entries(indices_ptr, values_ptr, positions_ptr, target, window, place, begin, offset, slot < filled)
        empty = (slot >= filled) & (slot < k)
        tl.store(indices_ptr + row * k + slot, tl.where(has_nan & (slot == 0), 0x3F3F3F3F, index_fill), empty)
        if values_ptr is not None:
            tl.store(values_ptr + row * k + slot, narrow(tl.full(slot.shape, value_fill, tl.float32), DTYPE), empty)
        if positions_ptr is not None:
            tl.store(positions_ptr + row * k + slot, -1, empty)


@functools.lru_cache(1024)
def _settings(candidates: int, maxima: int, itemsize: int, device: torch.device) -> tuple[int, int, dict[str, Any]]:
    """The words of each selection, and the launch options."""
    warps = _WARPS[power_of_two(max(candidates, maxima, 2048))][itemsize // 4]
    # A word for each thread. The interpreter has no warps to fill.
    fewest = 32 if triton.knobs.runtime.interpret else 1024 * warps
    candidates, maxima = power_of_two(max(candidates, fewest)), maxima and power_of_two(max(maxima, fewest))
    return candidates // 32, maxima // 32, {"num_warps": warps, **ASSERTING, **FUSING, **overlapped(device)}


def select(rows: Rows, begin: Tensor | None, end: Tensor | None, groups: Groups, nan: str, outputs: Outputs) -> None:
    """`nan` is "abort", "mark", "skip" (a NaN is no entry) or "highest"."""
    k, (listed, size, maxima), base = outputs.indices.shape[-1], groups, rows.base
    peaks, count = (maxima.base, maxima.length) if maxima else (None, 0)
    words, maxima_words, options = _settings(k * size or rows.places, count, base.element_size(), base.device)
    together = rows_per_program(rows.height, 4 * (words + maxima_words))
    constants = (size, nan, together, words, maxima_words)
    _select[(cdiv(rows.height, together),)](
        *rows, begin, end, listed, peaks, count // 8, *outputs, k, *constants, **options
    )
