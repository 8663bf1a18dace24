"""Adds up the values that go to the same row, in float32 and in a fixed order.

A stable sort puts each row's values in one run, and a program takes a chunk of the sorted list. The program
in whose chunk a run starts stores its sum. For the rest of a long run, which padding and frequent n-grams
make, it reads only one carry a chunk. The grid is (chunks, tiles of columns).
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, power_of_two

_CARRIES_AT_ONCE = tl.constexpr(8)


@triton.jit
def _row_at(rows_ptr: tl.tensor, place: tl.tensor, count: int) -> tl.tensor:
    return tl.load(rows_ptr + place, (place >= 0) & (place < count), other=-1)


@jit_kernel(do_not_specialize=["count"])
def _carry(
    values_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    carries_ptr: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """This chunk's part of a run that started before it."""
    chunk, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    before = _row_at(rows_ptr, chunk * ROWS - 1, count)
    if _row_at(rows_ptr, chunk * ROWS, count) == before:
        place = tile_rows(chunk, ROWS)
        continues = (place < count) & (_row_at(rows_ptr, place, count) == before)
        source = tl.load(order_ptr + place, continues, other=0)
        part = load(values_ptr + source * WIDTH + column, continues & (column < WIDTH))
        tl.store(carries_ptr + chunk * WIDTH + column, tl.sum(part, 0, keep_dims=True), column < WIDTH)


@jit_kernel(do_not_specialize=["count", "last_row"])
def _sum_runs(
    values_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    carries_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: int,
    last_row: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, in_row = chunk * ROWS, column < WIDTH
    before = _row_at(rows_ptr, start - 1, count)
    # All loads come ahead of the first store, so that they are in flight together.
    rows, values = (_row_at(rows_ptr, start, count),), ()
    for i in tl.static_range(ROWS):
        source = tl.load(order_ptr + tl.minimum(start + i, count - 1))
        values += (tl.load(values_ptr + source * WIDTH + column, in_row, other=0.0),)
        rows += (_row_at(rows_ptr, start + i + 1, count),)

    total = tl.zeros((1, COLUMNS), tl.float32)
    for i in tl.static_range(ROWS):
        total += values[i].to(tl.float32)
        row, ends = rows[i], rows[i + 1] != rows[i]
        owned = (row != before) & (row >= 0) & (row <= last_row)
        if i == ROWS - 1:
            following, more = chunk + 1, owned & (rows[ROWS] == row)
            while more:
                chunks = following + tl.arange(0, _CARRIES_AT_ONCE)[:, None]
                carried = (_row_at(rows_ptr, chunks * ROWS, count) == row) & in_row
                total += tl.sum(load(carries_ptr + chunks * WIDTH + column, carried), 0, keep_dims=True)
                following += _CARRIES_AT_ONCE
                more = _row_at(rows_ptr, following * ROWS, count) == row
        else:
            owned &= ends
        store(out_ptr + row.to(tl.int64) * WIDTH + column, total, tl.where(owned, in_row, False))
        total = tl.where(ends, 0.0, total)


def _tile(width: int) -> Tile:
    return Tile(16, min(max(power_of_two(width), 32), 256), 1)


def sum_by_slot(values: Tensor, rows: Tensor, order: Tensor, count: int, out: Tensor) -> None:
    """Value `order[i]` goes to `rows[i]`, which ascend. Writes only the rows of `out` that have a value."""
    (entries, width), tile = values.shape, _tile(values.shape[1])
    grid = (cdiv(entries, tile.rows), cdiv(width, tile.columns))
    carries = values.new_empty(grid[0], width, dtype=torch.float32)
    _carry[grid](values, rows, order, carries, entries, width, **tile.options())
    _sum_runs[grid](values, rows, order, carries, out, entries, count - 1, width, **tile.options())


def sum_into_rows(values: Tensor, rows: Tensor, num_rows: int, out: Tensor) -> None:
    # There are at most 2³¹ rows, and int32 sorts in half the passes.
    ascending, order = rows.int().sort(stable=True)
    sum_by_slot(values, ascending, order, num_rows, out.zero_())
