"""mhc_post: x'ⱼ = postⱼ·y + Σᵢ comb[i, j]·xᵢ for y [T, d], x [T, n, d], post [T, n] and comb [T, n, n]."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, own_tile, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.streams import (
    add_dots,
    add_unmixed,
    load_coefficients,
    load_each,
    next_stream,
    store_dots,
    weighted_sum,
    zeros_each,
)
from nnkit.kernels.triton.tiles import Tile, cdiv, row_tile


@jit_kernel(do_not_specialize=["tokens"])
def _post(
    y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    post_ptr: tl.tensor,
    comb_ptr: tl.tensor,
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
    at = token * (STREAMS * WIDTH) + column
    y = load(y_ptr + token * WIDTH + column, mask)
    x = load_each(x_ptr + at, mask, STREAMS, WIDTH)
    post = load_coefficients(post_ptr, token, live, STREAMS)
    comb = load_coefficients(comb_ptr, token, live, STREAMS * STREAMS)
    for j in tl.static_range(STREAMS):
        store(out_ptr + at + j * WIDTH, next_stream(y, x, post, comb, j), mask)


@jit_kernel(do_not_specialize=["tokens"])
def _post_backward(
    grad_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    post_ptr: tl.tensor,
    comb_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_post_ptr: tl.tensor,
    grad_comb_ptr: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tile_rows(tl.program_id(0), ROWS)
    live = token < tokens
    post = load_coefficients(post_ptr, token, live, STREAMS)
    if grad_x_ptr is not None:
        comb = load_coefficients(comb_ptr, token, live, STREAMS * STREAMS)
    grad_post = zeros_each(STREAMS, ROWS, COLUMNS // 8)
    grad_comb = zeros_each(STREAMS * STREAMS, ROWS, COLUMNS // 8)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        mask = live & (column < WIDTH)
        at = token * (STREAMS * WIDTH) + column
        grad = load_each(grad_ptr + at, mask, STREAMS, WIDTH)
        x = load_each(x_ptr + at, mask, STREAMS, WIDTH)
        y = load(y_ptr + token * WIDTH + column, mask)
        grad_post = add_dots(grad_post, (y,), grad)
        grad_comb = add_dots(grad_comb, x, grad)
        store(grad_y_ptr + token * WIDTH + column, weighted_sum(post, grad), mask)
        if grad_x_ptr is not None:
            for i in tl.static_range(STREAMS):
                store(grad_x_ptr + at + i * WIDTH, add_unmixed(tl.zeros_like(y), grad, comb, i), mask)
    store_dots(grad_post_ptr + token * STREAMS, grad_post, live)
    store_dots(grad_comb_ptr + token * (STREAMS * STREAMS), grad_comb, live)


def _forward_tile(width: int) -> Tile:
    return row_tile(width, 1024, 1024)


def _backward_tile(width: int) -> Tile:
    return row_tile(width, 512, 512, warps=2)


def post_forward(y: Tensor, x: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    streams, width = x.shape[-2:]
    tokens, tile = y.numel() // width, _forward_tile(width)
    grid = (cdiv(tokens, tile.rows) * cdiv(width, tile.columns),)
    _post[grid](y, x, post, comb, out, tokens, streams, width, **tile.options())


def post_backward(
    grad: Tensor,
    y: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
    grad_y: Tensor,
    grad_x: Tensor | None,
    grad_post: Tensor,
    grad_comb: Tensor,
) -> None:
    streams, width = x.shape[-2:]
    tokens, tile = y.numel() // width, _backward_tile(width)
    _post_backward[(cdiv(tokens, tile.rows),)](
        grad, y, x, post, comb, grad_y, grad_x, grad_post, grad_comb, tokens, streams, width, **tile.options()
    )


def post_branch_grads(
    grad: Tensor, y: Tensor, x: Tensor, post: Tensor, grad_y: Tensor, grad_post: Tensor, grad_comb: Tensor
) -> None:
    post_backward(grad, y, x, post, None, grad_y, None, grad_post, grad_comb)
