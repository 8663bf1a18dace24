"""sinkhorn_momentum_update on [rows, width]. The same pass gives the direction's row norms."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.launch import cdiv
from nnkit.kernels.triton.sinkhorn.scaled import listed_rows, whole_rows


@triton.jit(do_not_specialize=["rows"])
def _momentum_update(
    grad_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    row_norm_ptr: tl.tensor,
    momentum_norm_ptr: tl.tensor,
    rows: int,
    beta: float,
    one_minus_beta: float,
    NESTEROV: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    source = listed_rows(ids_ptr, row, rows)
    decay = beta if decay_ptr is None else load(decay_ptr + source, row < rows)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    momentum_squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        buffer = buffer_ptr + source * WIDTH + column
        fresh = one_minus_beta * load(grad_ptr + at, mask)
        direction = tl.fma(load(buffer, mask), decay, fresh)
        store(buffer, direction, mask)
        momentum_squares += direction * direction
        if NESTEROV:
            direction = tl.fma(direction, beta, fresh)
        tl.store(direction_ptr + at, direction, mask)
        squares += direction * direction
    tl.store(row_norm_ptr + row, tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True)), row < rows)
    if momentum_norm_ptr is not None:
        tl.store(momentum_norm_ptr + row, tl.sqrt_rn(tl.sum(momentum_squares, 1, keep_dims=True)), row < rows)


def _launch(grad: Tensor, tensors: tuple[Tensor | None, ...], beta: float, nesterov: bool) -> None:
    (rows, width), tile = grad.shape, whole_rows(grad.shape[1], per_thread=16)
    _momentum_update[(cdiv(rows, tile.rows),)](grad, *tensors, rows, beta, 1 - beta, nesterov, width, **tile.options())


def momentum_update(
    grad: Tensor, buffer: Tensor, beta: float, nesterov: bool, direction: Tensor, row_norm: Tensor
) -> None:
    _launch(grad, (buffer, None, None, direction, row_norm, None), beta, nesterov)


def refresh_rows(
    grad: Tensor,
    ids: Tensor,
    buffer: Tensor,
    row_decay: Tensor,
    beta: float,
    nesterov: bool,
    row_norm: Tensor,
    momentum_norm: Tensor,
) -> None:
    _launch(grad, (buffer, ids, row_decay, grad, row_norm, momentum_norm), beta, nesterov)
