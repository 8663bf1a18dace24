"""Divides each matrix by its Frobenius norm, as it pads it and casts it for the products."""

from torch import Tensor, float64

import triton.language as tl
from nnkit.kernels.triton.device import load, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import FUSING, cdiv, loop_count, row_tile

_BLOCK = 4096
# The programs that share a matrix's squares. Their number follows its size alone, so its bits are those of any batch.
_MOST_PARTS = 64


@jit_kernel(do_not_specialize=["parts", "steps"])
def _sum_squares(
    matrices_ptr: tl.tensor, squares_ptr: tl.tensor, size: tl.int64, parts: int, steps: int, BLOCK: tl.constexpr
) -> None:
    matrix, part = (tl.program_id(0) // parts).to(tl.int64), (tl.program_id(0) % parts).to(tl.int64)
    # No square of a float32 overflows or vanishes in float64.
    total = tl.zeros((BLOCK,), tl.float64)
    for step in range(steps):
        at = (part + step * parts) * BLOCK + tl.arange(0, BLOCK)
        values = load(matrices_ptr + matrix * size + at, at < size).to(tl.float64)
        total += values * values
    tl.store(squares_ptr + tl.program_id(0), tl.sum(total))


@jit_kernel(do_not_specialize=["parts"])
def _normalize(
    matrices_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts: int,
    height: int,
    width: int,
    padded_height: int,
    padded_width: int,
    unit: float,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(padded_width, COLUMNS)
    tiles = tl.cdiv(padded_height, ROWS) * blocks
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    row, column = tile // blocks * ROWS + tl.arange(0, ROWS)[:, None], tile % blocks * COLUMNS + tl.arange(0, COLUMNS)
    values = load(matrices_ptr + (matrix * height + row) * width + column, (row < height) & (column < width))
    part = tl.arange(0, PARTS)
    norm = tl.sqrt(tl.sum(tl.load(squares_ptr + matrix * parts + part, part < parts, other=0.0)))
    inverse = (1 / tl.where(norm < 2.0**-126, float("inf"), norm)).to(tl.float32)
    out = out_ptr + (matrix * padded_height + row) * padded_width + column
    store(out, values * inverse * unit, (row < padded_height) & (column < padded_width))


def normalize(matrices: Tensor, out: Tensor, unit: float) -> None:
    """Fill the corner of each matrix of `out` with one of `matrices`, scaled to the norm `unit`. The rest is 0."""
    (count, *padded), (height, width) = out.shape, matrices.shape[-2:]
    blocks = cdiv(height * width, _BLOCK)
    parts = min(cdiv(blocks, 4), _MOST_PARTS)
    squares = out.new_empty(count, parts, dtype=float64)
    steps = loop_count(cdiv(blocks, parts))
    _sum_squares[(count * parts,)](matrices, squares, height * width, parts, steps, _BLOCK, num_warps=8, **FUSING)
    tile = row_tile(padded[1], 256, 8192, warps=8)
    _normalize[(count * cdiv(padded[0], tile.rows) * cdiv(padded[1], tile.columns),)](
        matrices, squares, out, parts, height, width, *padded, unit, _MOST_PARTS, **tile.options()
    )
