"""The passes before and after the iteration: clipping, momentum and a cast, then decay, the update and its rounding."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, own_tile, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.rounding import round_stochastically
from nnkit.kernels.triton.tiles import Tile, cdiv, row_tile


@jit_kernel(do_not_specialize=["rows"])
def _muon_advance(
    grad_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    finite_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    rows: int,
    beta: float,
    one_minus_beta: float,
    NESTEROV: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = own_tile(WIDTH, ROWS, COLUMNS)
    at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    fresh, direction = load(grad_ptr + at, mask), load(buffer_ptr + at, mask)
    if factor_ptr is not None:
        fresh *= tl.load(factor_ptr).to(tl.float32)
    fresh *= one_minus_beta
    direction, finite = tl.fma(direction, beta, fresh), tl.load(finite_ptr)
    store(buffer_ptr + at, direction, tl.where(finite, mask, False))
    if NESTEROV:
        direction = tl.fma(direction, beta, fresh)
    store(direction_ptr + at, tl.where(finite, direction, 0.0), mask)


@jit_kernel(do_not_specialize=["rows", "first_row"])
def _muon_descend(
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    rows: int,
    first_row: tl.int64,
    alpha: float,
    weight_decay: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = own_tile(WIDTH, ROWS, COLUMNS)
    at, mask, rate = row * WIDTH + column, (row < rows) & (column < WIDTH), tl.load(rate_ptr)
    weight = load(weight_ptr + at, mask) * (1 - rate * weight_decay) - rate * (load(update_ptr + at, mask) * alpha)
    if seed_ptr is not None:
        weight = round_stochastically(weight, tl.load(seed_ptr), first_row + row, column, weight_ptr.dtype.element_ty)
    store(weight_ptr + at, weight, mask)


def _tiled(matrix: Tensor) -> tuple[tuple[int], Tile]:
    tile = row_tile(matrix.shape[1], 256, 2048)
    return (cdiv(len(matrix), tile.rows) * cdiv(matrix.shape[1], tile.columns),), tile


def advance(
    grad: Tensor, buffer: Tensor, direction: Tensor, finite: Tensor, factor: Tensor | None, beta: float, nesterov: bool
) -> None:
    grid, tile = _tiled(grad)
    _muon_advance[grid](
        grad, buffer, direction, finite, factor, len(grad), beta, 1 - beta, nesterov, grad.shape[1], **tile.options()
    )


def descend(
    update: Tensor,
    weight: Tensor,
    rate: Tensor,
    alpha: float,
    weight_decay: float,
    rounding_seed: Tensor | None,
    first_row: int,
) -> None:
    (grid, tile), (rows, width) = _tiled(weight), weight.shape
    _muon_descend[grid](
        update, weight, rate, rounding_seed, rows, first_row, alpha, weight_decay, width, **tile.options()
    )
