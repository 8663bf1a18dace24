"""mhc_pre_apply_mix: Σᵢ preᵢ·xᵢ for x [T, n, d] and pre [T, n]."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, own_tile, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.streams import (
    add_dots,
    load_coefficients,
    load_each,
    store_dots,
    weighted_sum,
    zeros_each,
)
from nnkit.kernels.triton.tiles import Tile, cdiv, row_tile


@jit_kernel(do_not_specialize=["tokens"])
def _pre_apply_mix(
    x_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = own_tile(WIDTH, ROWS, COLUMNS)
    live = token < tokens
    mask = live & (column < WIDTH)
    x = load_each(x_ptr + token * (STREAMS * WIDTH) + column, mask, STREAMS, WIDTH)
    store(out_ptr + token * WIDTH + column, weighted_sum(load_coefficients(pre_ptr, token, live, STREAMS), x), mask)


@jit_kernel(do_not_specialize=["tokens"])
def _pre_apply_mix_backward(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_pre_ptr: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Last tokens first: the next kernel starts with the first ones, and finds them in L2.
    token = tile_rows(tl.num_programs(0) - 1 - tl.program_id(0), ROWS)
    live = token < tokens
    if grad_x_ptr is not None:
        pre = load_coefficients(pre_ptr, token, live, STREAMS)
    grad_pre = zeros_each(STREAMS, ROWS, COLUMNS // 8)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        mask = live & (column < WIDTH)
        at = token * (STREAMS * WIDTH) + column
        grad = load(grad_ptr + token * WIDTH + column, mask)
        grad_pre = add_dots(grad_pre, (grad,), load_each(x_ptr + at, mask, STREAMS, WIDTH))
        if grad_x_ptr is not None:
            for i in tl.static_range(STREAMS):
                store(grad_x_ptr + at + i * WIDTH, pre[i] * grad, mask)
    store_dots(grad_pre_ptr + token * STREAMS, grad_pre, live)


def _forward_tile(width: int) -> Tile:
    return row_tile(width, 1024, 1024)


def _backward_tile(width: int) -> Tile:
    return row_tile(width, 1024, 1024)


def pre_apply_mix_forward(x: Tensor, pre: Tensor, out: Tensor) -> None:
    streams, width = x.shape[-2:]
    tokens, tile = pre.numel() // streams, _forward_tile(width)
    grid = (cdiv(tokens, tile.rows) * cdiv(width, tile.columns),)
    _pre_apply_mix[grid](x, pre, out, tokens, streams, width, **tile.options())


def pre_apply_mix_backward(
    grad: Tensor, x: Tensor, pre: Tensor | None, grad_x: Tensor | None, grad_pre: Tensor
) -> None:
    streams, width = x.shape[-2:]
    tokens, tile = grad.numel() // width, _backward_tile(width)
    _pre_apply_mix_backward[(cdiv(tokens, tile.rows),)](
        grad, x, pre, grad_x, grad_pre, tokens, streams, width, **tile.options()
    )


def pre_grad(grad: Tensor, x: Tensor, grad_pre: Tensor) -> None:
    pre_apply_mix_backward(grad, x, None, None, grad_pre)
