"""Backward across the border of two blocks, where x = mhc_post(y, before, post, comb) enters the second.

One pass writes the gradient of x, as project_backward does, and from it those of y, post and comb.
x itself is rebuilt in registers from tiles that these need anyway. In single-pass mHC the pass also
gives the gradient of the carried mix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnkit.kernels.triton.device import load, narrow_for_reuse, store, tile_rows
from nnkit.kernels.triton.launch import Tile, cdiv, hardware
from nnkit.kernels.triton.mhc.products import back_project, padded_mixes, precision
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

_SPAN = 1024


@triton.jit(do_not_specialize=["tokens"])
def _border_backward(
    grad_out_ptr: tl.tensor,
    next_comb_ptr: tl.tensor,
    grad_mixed_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    grad_projection_ptr: tl.tensor,
    x_factor_ptr: tl.tensor,
    fn_ptr: tl.tensor,
    y_ptr: tl.tensor,
    before_ptr: tl.tensor,
    post_ptr: tl.tensor,
    comb_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: int,
    CARRIED: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_MIXES: tl.constexpr,
    SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    MIXES: tl.constexpr = STREAMS * (STREAMS + 2)
    SPLITS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    split = tl.program_id(0) % SPLITS
    token = tile_rows(tl.program_id(0) // SPLITS, ROWS)
    live = token < tokens
    mix = tl.arange(0, PADDED_MIXES)[None, :]
    grad_projection = load(grad_projection_ptr + token * MIXES + mix, live & (mix < MIXES))
    x_factor = load(x_factor_ptr + token, live)
    pre = load_coefficients(pre_ptr, token, live, STREAMS)
    post = load_coefficients(post_ptr, token, live, STREAMS)
    comb = load_coefficients(comb_ptr, token, live, STREAMS * STREAMS)
    next_comb = load_coefficients(next_comb_ptr, token, live, STREAMS * STREAMS)

    grad_pre = zeros_each(STREAMS, ROWS, COLUMNS // 8)
    grad_post = zeros_each(STREAMS, ROWS, COLUMNS // 8)
    grad_comb = zeros_each(STREAMS * STREAMS, ROWS, COLUMNS // 8)
    for start in tl.range(0, SPAN, COLUMNS, num_stages=STAGES):
        fn_column = split * SPAN + start + tl.arange(0, COLUMNS)[:, None]
        fn_mask = (mix < MIXES) & (fn_column < WIDTH)
        through_fn = ()
        for i in tl.static_range(STREAMS):
            fn = load(fn_ptr + mix * (STREAMS * WIDTH) + i * WIDTH + fn_column, fn_mask)
            through_fn += (back_project(grad_projection, fn, PRECISION),)

        column = split * SPAN + start + tl.arange(0, COLUMNS)[None, :]
        at, mask = token * (STREAMS * WIDTH) + column, live & (column < WIDTH)
        grad_out = load_each(grad_out_ptr + at, mask, STREAMS, WIDTH)
        grad_mixed = load(grad_mixed_ptr + token * WIDTH + column, mask)
        before = load_each(before_ptr + at, mask, STREAMS, WIDTH)
        y = load(y_ptr + token * WIDTH + column, mask)
        x, grad_x = (), ()
        for i in tl.static_range(STREAMS):
            x += (narrow_for_reuse(next_stream(y, before, post, comb, i), before_ptr.dtype.element_ty).to(tl.float32),)
            total = tl.fma(x_factor, x[i], through_fn[i])
            total = add_unmixed(tl.fma(pre[i], grad_mixed, total), grad_out, next_comb, i)
            rounded = narrow_for_reuse(total, grad_x_ptr.dtype.element_ty)
            tl.store(grad_x_ptr + at + i * WIDTH, rounded, mask)
            grad_x += (rounded.to(tl.float32),)
        store(grad_y_ptr + token * WIDTH + column, weighted_sum(post, grad_x), mask)
        grad_post = add_dots(grad_post, (y,), grad_x)
        grad_comb = add_dots(grad_comb, before, grad_x)
        if CARRIED:
            grad_pre = add_dots(grad_pre, (grad_mixed,), x)

    partials = partials_ptr + (token * SPLITS + split) * MIXES
    if CARRIED:
        store_dots(partials, grad_pre, live)
    store_dots(partials + STREAMS, grad_post, live)
    store_dots(partials + 2 * STREAMS, grad_comb, live)


@triton.jit(do_not_specialize=["tokens"])
def _sum_splits(
    partials_ptr: tl.tensor,
    grad_pre_ptr: tl.tensor,
    grad_post_ptr: tl.tensor,
    grad_comb_ptr: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    MIXES: tl.constexpr = STREAMS * (STREAMS + 2)
    token, mix = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (mix < MIXES)
    if grad_pre_ptr is None:
        mask &= mix >= STREAMS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in tl.range(SPLITS, loop_unroll_factor=4):
        total += load(partials_ptr + (token * SPLITS + split) * MIXES + mix, mask)
    if grad_pre_ptr is not None:
        tl.store(grad_pre_ptr + token * STREAMS + mix, total, mask & (mix < STREAMS))
    tl.store(grad_post_ptr + token * STREAMS + mix - STREAMS, total, mask & (mix >= STREAMS) & (mix < 2 * STREAMS))
    tl.store(grad_comb_ptr + token * (STREAMS * STREAMS) + mix - 2 * STREAMS, total, mask & (mix >= 2 * STREAMS))


def _tile(x: Tensor) -> Tile:
    if x.dtype == torch.float32 or x.shape[-2] > 4 or not hardware(x.device).roomy:
        return Tile(16, 16 if x.shape[-2] > 4 else 32, 4, 1)
    return Tile(32, 32, 4, 2)


def border_backward(
    grad_out: Tensor,
    next_comb: Tensor,
    grad_mixed: Tensor,
    pre: Tensor,
    grad_projection: Tensor,
    x_factor: Tensor,
    fn: Tensor,
    y: Tensor,
    before: Tensor,
    post: Tensor,
    comb: Tensor,
    carried: bool,
    grad_x: Tensor,
    grad_y: Tensor,
    grad_pre: Tensor,
    grad_post: Tensor,
    grad_comb: Tensor,
) -> None:
    (streams, width), mixes = before.shape[-2:], fn.shape[0]
    tokens, tile = x_factor.numel(), _tile(before)
    span = min(_SPAN, cdiv(width, tile.columns) * tile.columns)
    splits, padded = cdiv(width, span), padded_mixes(mixes)
    partials = fn.new_empty(tokens, splits, mixes)
    _border_backward[(cdiv(tokens, tile.rows) * splits,)](
        *(grad_out, next_comb, grad_mixed, pre, grad_projection, x_factor, fn, y, before, post, comb),
        *(grad_x, grad_y, partials, tokens, carried, streams, width, padded, span, precision(before), tile.stages),
        **tile.options(),
    )
    _sum_splits[(cdiv(tokens, 16),)](
        partials, grad_pre if carried else None, grad_post, grad_comb, tokens, streams, splits, 16, padded
    )
