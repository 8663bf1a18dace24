"""sinkhorn_momentum_update on [rows, width]. The same pass gives the direction's row norms."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.launch import cdiv
from nnkit.kernels.triton.sinkhorn.scaled import whole_rows


@triton.jit(do_not_specialize=["rows"])
def _momentum_update(
    grad_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    row_norm_ptr: tl.tensor,
    rows: int,
    beta: float,
    one_minus_beta: float,
    NESTEROV: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        fresh = one_minus_beta * load(grad_ptr + at, mask)
        direction = tl.fma(load(buffer_ptr + at, mask), beta, fresh)
        store(buffer_ptr + at, direction, mask)
        if NESTEROV:
            direction = tl.fma(direction, beta, fresh)
        tl.store(direction_ptr + at, direction, mask)
        squares += direction * direction
    tl.store(row_norm_ptr + row, tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True)), row < rows)


def momentum_update(
    grad: Tensor, buffer: Tensor, beta: float, nesterov: bool, direction: Tensor, row_norm: Tensor
) -> None:
    (rows, width), tile = grad.shape, whole_rows(grad.shape[1], per_thread=16)
    _momentum_update[(cdiv(rows, tile.rows),)](
        grad, buffer, direction, row_norm, rows, beta, 1 - beta, nesterov, width, **tile.options()
    )
