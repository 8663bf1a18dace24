"""Norm and rotation, with whole heads in registers."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, own_rows, store
from nnkit.kernels.triton.launch import Kernel, jit_kernel
from nnkit.kernels.triton.tiles import cdiv, row_tile


@triton.jit
def _turned(
    x: tl.tensor, turns_ptr: tl.tensor, token: tl.tensor, WIDTH: tl.constexpr, PAIRS: tl.constexpr, BACK: tl.constexpr
) -> tl.tensor:
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (WIDTH // 2 - PAIRS)
    pointers, turns = turns_ptr + token * (2 * PAIRS) + pair, (pair >= 0) & (pair < PAIRS)
    cos, sin = load(pointers, turns), load(pointers + PAIRS, turns) * (-1.0 if BACK else 1.0)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    both = tl.join(tl.where(turns, even * cos - odd * sin, even), tl.where(turns, odd * cos + even * sin, odd))
    return tl.reshape(both, x.shape)


@jit_kernel(do_not_specialize=["rows"])
def _rotate(
    x_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    eps: float,
    rows: tl.int64,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = own_rows(rows, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    x = load(x_ptr + row * WIDTH + column, column < WIDTH)
    if rstd_ptr is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        tl.store(rstd_ptr + row, rstd, exists)
        x *= rstd
    turned = _turned(x, turns_ptr, row // HEADS, WIDTH, PAIRS, BACK)
    store(out_ptr + row * WIDTH + column, turned, exists & (column < WIDTH))


@jit_kernel(do_not_specialize=["rows"])
def _norm_and_rotate_backward(
    grad_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    rows: tl.int64,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = own_rows(rows, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at = row * WIDTH + column
    grad, out = load(grad_ptr + at, column < WIDTH), load(out_ptr + at, column < WIDTH)
    # A rotation keeps lengths and angles, so the norm's gradient can be taken on its far side.
    grad = (grad - out * (tl.sum(grad * out, 1, keep_dims=True) / WIDTH)) * tl.load(rstd_ptr + row)
    store(grad_x_ptr + at, _turned(grad, turns_ptr, row // HEADS, WIDTH, PAIRS, BACK), exists & (column < WIDTH))


def _launch(kernel: Kernel, x: Tensor, turns: Tensor, back: bool, *arguments: object) -> None:
    rows, (heads, width) = x.shape[:-1].numel(), x.shape[-2:]
    tile = row_tile(width, 512, 2048)
    kernel[(cdiv(rows, tile.rows),)](x, turns, *arguments, rows, heads, width, turns.shape[-1], back, **tile.options())


def rotate_forward(x: Tensor, turns: Tensor, inverse: bool, out: Tensor) -> None:
    _launch(_rotate, x, turns, inverse, out, None, 0.0)


def norm_and_rotate_forward(x: Tensor, turns: Tensor, inverse: bool, eps: float, out: Tensor, rstd: Tensor) -> None:
    _launch(_rotate, x, turns, inverse, out, rstd, eps)


def norm_and_rotate_backward(
    grad: Tensor, turns: Tensor, inverse: bool, out: Tensor, rstd: Tensor, grad_x: Tensor
) -> None:
    _launch(_norm_and_rotate_backward, grad, turns, not inverse, out, rstd, grad_x)
