"""Reorders a selection in place, from ascending indices to descending values. Ties and fills keep their order."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, order_key, own_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.select import Outputs
from nnkit.kernels.triton.selection.window import Rows, row_range
from nnkit.kernels.triton.tiles import FUSING, cdiv, overlapped, rows_per_program


@triton.jit
def _ascending(keys: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """A bitonic sort of each row. `tl.sort` is one too, but takes the interpreter seconds for a hundred keys."""
    slot = tl.arange(0, keys.shape[1])[None, :]
    for level in tl.static_range(LEVELS):
        for step in tl.static_range(level, -1, -1):
            pairs = tl.reshape(keys, (keys.shape[0], keys.shape[1] >> step + 1, 2, 1 << step))
            other = tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, keys.shape)
            keeps_lower = (slot >> step ^ slot >> level + 1) & 1 == 0
            keys = tl.where((keys < other) == keeps_lower, keys, other)
    return keys


@jit_kernel(do_not_specialize=["rows", "length", "k"])
def _sort_selection(
    indices_ptr: tl.tensor,
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    begin_ptr: tl.tensor,
    end_ptr: tl.tensor,
    rows: int,
    length: int,
    k: int,
    ROWS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    await_inputs()
    row, exists = own_rows(rows, ROWS)
    begin, end = row_range(begin_ptr, end_ptr, row, length)
    slot = tl.arange(0, 2**LEVELS)[None, :]
    real = slot < tl.minimum(end - begin, k)
    value = tl.load(values_ptr + row * k + slot, real)
    # The slot rides in the key's lowest 12 bits.
    if value.dtype == tl.float32:
        key = tl.where(real, -order_key(value), 2**31 - 1).to(tl.int64) << 12
    else:
        bits = value.to(tl.int16, bitcast=True).to(tl.int32)
        key = tl.where(real, tl.where(bits < 0, bits + 2**15, -bits), 2**15) << 12
    source = row * k + (_ascending(key | slot, LEVELS) & 4095)
    target, mask = row * k + slot, exists & (slot < k)
    index, value = tl.load(indices_ptr + source, mask), tl.load(values_ptr + source, mask)
    if positions_ptr is not None:
        position = tl.load(positions_ptr + source, mask)
    # Every thread reads before any writes.
    tl.debug_barrier()
    tl.store(indices_ptr + target, index, mask)
    tl.store(values_ptr + target, value, mask)
    if positions_ptr is not None:
        tl.store(positions_ptr + target, position, mask)


def sort_selection(outputs: Outputs, rows: Rows, begin: Tensor | None, end: Tensor | None) -> None:
    k = outputs.indices.shape[-1]
    levels = max((k - 1).bit_length(), 5)
    together = rows_per_program(rows.height, 2**levels)
    options = {"num_warps": min(2**levels // 32, 16), **FUSING, **overlapped(rows.base.device)}
    sizes = (rows.height, rows.length, k, together, levels)
    _sort_selection[(cdiv(rows.height, together),)](*outputs[:3], begin, end, *sizes, **options)
