"""Device functions on U = diag(row_scale)·matrix·diag(col_scale), which is never stored."""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load
from nnkit.kernels.triton.tiles import Tile, power_of_two, row_tile


def whole_rows(width: int, per_thread: int) -> Tile:
    """A tile that holds rows of up to 8192 values in registers. Wider ones are read twice, then mostly from L2."""
    elements = min(max(power_of_two(width), 2048), 8192)
    return row_tile(width, elements, elements, elements // (32 * per_thread), occupancy=16384 // elements)


@triton.jit
def listed_rows(ids_ptr: tl.tensor, row: tl.tensor, rows: int) -> tl.tensor:
    """Where U's rows lie in a table: at their ids, or without a list at their own numbers."""
    return row if ids_ptr is None else tl.load(ids_ptr + row, row < rows, other=0)


@triton.jit
def column_scales(col_scale_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    # Loaded in the tile's shape. A single row would get another layout, and every tile would be converted to it.
    column = tl.broadcast_to(column, (row.shape[0], column.shape[1]))
    return load(col_scale_ptr + column, column < WIDTH)


@triton.jit
def row_scaled(
    matrix_ptr: tl.tensor, row: tl.tensor, row_scale: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows whose scale is 0, as it must be past the end, are not read."""
    return load(matrix_ptr + row * WIDTH + column, (row_scale != 0) & (column < WIDTH)) * row_scale


@triton.jit
def scaled_tile(
    matrix_ptr: tl.tensor,
    col_scale_ptr: tl.tensor,
    row: tl.tensor,
    row_scale: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    return row_scaled(matrix_ptr, row, row_scale, column, WIDTH) * column_scales(col_scale_ptr, row, column, WIDTH)


@triton.jit
def row_norms(
    first: tl.tensor,
    matrix_ptr: tl.tensor,
    col_scale_ptr: tl.tensor,
    row: tl.tensor,
    row_scale: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The norms [ROWS, 1] of U's rows, whose first tile is already loaded."""
    squares = first * first
    for start in range(COLUMNS, WIDTH, COLUMNS):
        tile = scaled_tile(matrix_ptr, col_scale_ptr, row, row_scale, start + tl.arange(0, COLUMNS)[None, :], WIDTH)
        squares += tile * tile
    return tl.sqrt(tl.sum(squares, 1, keep_dims=True))
