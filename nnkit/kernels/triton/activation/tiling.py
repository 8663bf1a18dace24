"""Tiles for kernels that read each value once, and write it in another dtype."""

import functools

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import own_tile
from nnkit.kernels.triton.tiles import Tile, cdiv, row_tile


@triton.jit
def own_offsets(
    rows: int, WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr
) -> tl.tuple:
    """Offsets [ROWS, COLUMNS] of this program's tile in rows that are STRIDE apart, and its mask.

    A thread takes RUN neighbours. Left alone, each dtype would get 16 bytes a thread, and values
    would cross shared memory between a load and a store.
    """
    row, column = own_tile(WIDTH, ROWS, COLUMNS)
    return tl.max_contiguous(row * STRIDE + column, [1, RUN]), (row < rows) & (column < WIDTH)


def run_length(first: Tensor, second: Tensor) -> int:
    """The values in 16 bytes of the wider dtype."""
    return 16 // max(first.itemsize, second.itemsize)


@functools.cache
def streaming_tile(width: int, columns: int, elements: int, warps: int) -> Tile:
    """`row_tile`, with fewer columns where that leaves none idle: 256 for a width of 6400."""
    divisor = width & -width
    return row_tile(width, min(columns, divisor) if divisor >= 128 else columns, elements, warps)


def tile_grid(rows: int, width: int, tile: Tile) -> tuple[int]:
    return (cdiv(rows, tile.rows) * cdiv(width, tile.columns),)
