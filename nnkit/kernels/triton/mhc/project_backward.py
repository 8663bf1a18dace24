"""The whole gradient of the streams in one write, and fn's gradient from the same tiles of x.

    grad_xᵢ = grad_projection·fnᵢ + x_factor·xᵢ + preᵢ·grad_mixed + Σⱼ comb[i, j]·grad_outⱼ

A program keeps a few columns of fn and of its gradient, and walks over the tokens. Between two blocks, where
x = mhc_post(y, before, last_post, last_comb), the same pass also gives that update's gradients.
"""

from collections.abc import Sequence

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, narrow_for_reuse, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.products import (
    add_product,
    back_project,
    group_columns,
    group_size,
    grouped,
    is_tuned,
    padded_mixes,
    precision,
    split_wide,
)
from nnkit.kernels.triton.mhc.streams import (
    add_unmixed,
    load_coefficients,
    load_each,
    next_stream,
    store_many_dots,
    tile_dots,
    weighted_sum,
    zeros_each,
)
from nnkit.kernels.triton.partial_sums import sum_partials
from nnkit.kernels.triton.tiles import Tile, cdiv, share_rows


@jit_kernel(do_not_specialize=["tokens", "steps"], do_not_specialize_on_alignment=["dots_ptr"])
def _project_backward(
    x_ptr: tl.tensor,
    grad_projection_ptr: tl.tensor,
    fn_ptr: tl.tensor,
    x_factor_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    grad_mixed_ptr: tl.tensor,
    comb_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    y_ptr: tl.tensor,
    before_ptr: tl.tensor,
    last_post_ptr: tl.tensor,
    last_comb_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    dots_ptr: tl.tensor,
    tokens: int,
    steps: int,
    DOTS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    PADDED_MIXES: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = grad_x_ptr.dtype.element_ty
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mix = tl.arange(0, PADDED_MIXES)[None, :]
    GROUPS: tl.constexpr = STREAMS // GROUP
    fn_column, real = group_columns(tl.program_id(0) * COLUMNS, GROUP, WIDTH, COLUMNS)
    fn_at, fn_mask = mix * (STREAMS * WIDTH) + fn_column[:, None], (mix < MIXES) & real[:, None]
    # With more streams, a program's share of fn does not fit on the chip.
    KEEPS_FN: tl.constexpr = STREAMS <= 4
    if KEEPS_FN:
        kept_fn = load_each(fn_ptr + fn_at, fn_mask, GROUPS, GROUP * WIDTH)

    grad_fn = zeros_each(GROUPS, GROUP * COLUMNS, PADDED_MIXES)
    for step in tl.range(steps, num_stages=STAGES):
        token = tile_rows(step * tl.num_programs(1) + tl.program_id(1), ROWS)
        live = token < tokens
        at, single_at = token * (STREAMS * WIDTH) + column[None, :], token * WIDTH + column[None, :]
        mask = live & (column < WIDTH)[None, :]
        grad_projection = load(grad_projection_ptr + token * MIXES + mix, live & (mix < MIXES))
        through_fn = ()
        for i in tl.static_range(GROUPS):
            fn = kept_fn[i] if KEEPS_FN else load(fn_ptr + fn_at + i * GROUP * WIDTH, fn_mask)
            through_fn += back_project(grad_projection, fn, GROUP, PRECISION)

        if y_ptr is not None:
            y = load(y_ptr + single_at, mask)
            before = load_each(before_ptr + at, mask, STREAMS, WIDTH)
            last_post = load_coefficients(last_post_ptr, token, live, STREAMS, STAGES)
            last_comb = load_coefficients(last_comb_ptr, token, live, STREAMS * STREAMS, STAGES)
        stored, x = (), ()
        for i in tl.static_range(STREAMS):
            if y_ptr is not None:
                # Making x again, to the same bits, is faster than reading it.
                stored += (narrow_for_reuse(next_stream(y, before, last_post, last_comb, i), DTYPE),)
            else:
                stored += (tl.load(x_ptr + at + i * WIDTH, mask, other=0.0),)
            x += (stored[i].to(tl.float32),)
        x_factor = load(x_factor_ptr + token, live)
        if grad_mixed_ptr is not None:
            grad_mixed = load(grad_mixed_ptr + single_at, mask)
            pre = load_coefficients(pre_ptr, token, live, STREAMS, STAGES)
        if grad_out_ptr is not None:
            grad_out = load_each(grad_out_ptr + at, mask, STREAMS, WIDTH)
            comb = load_coefficients(comb_ptr, token, live, STREAMS * STREAMS, STAGES)

        grad_x = ()
        for i in tl.static_range(STREAMS):
            total = tl.fma(x_factor, x[i], through_fn[i])
            if grad_mixed_ptr is not None:
                total = tl.fma(pre[i], grad_mixed, total)
            if grad_out_ptr is not None:
                total = add_unmixed(total, grad_out, comb, i)
            rounded = narrow_for_reuse(total, DTYPE)
            tl.store(grad_x_ptr + at + i * WIDTH, rounded, mask)
            grad_x += (rounded.to(tl.float32),)

        if y_ptr is not None:
            store(grad_y_ptr + single_at, weighted_sum(last_post, grad_x), mask)
            dots = tile_dots(before + (y,), grad_x)
            if DOTS > STREAMS * (STREAMS + 1):
                dots += tile_dots((grad_mixed,), x)
            store_many_dots(dots_ptr + (token * tl.num_programs(0) + tl.program_id(0)) * DOTS, dots, live)

        terms = split_wide(grad_projection, DTYPE)
        operands, updated = grouped(stored, GROUP), ()
        for i in tl.static_range(GROUPS):
            accumulated = grad_fn[i]
            for term in tl.static_range(len(terms)):
                accumulated = add_product(accumulated, tl.trans(operands[i]), terms[term], PRECISION)
            updated += (accumulated,)
        grad_fn = updated

    partials = partials_ptr + tl.program_id(1).to(tl.int64) * (MIXES * STREAMS * WIDTH)
    for i in tl.static_range(GROUPS):
        tl.store(partials + fn_at + i * GROUP * WIDTH, grad_fn[i], fn_mask)


def _tile(x: Tensor, mixes: int) -> Tile:
    if not is_tuned(x):
        return Tile(16, 32 if mixes <= 32 else 16, 4 if mixes <= 16 else 8, 1, 2)
    return Tile(16, 64, 4, 3, 2)


def launch(
    inputs: Sequence[Tensor | None],
    grad_x: Tensor,
    grad_fn: Tensor,
    update: tuple[Tensor, ...] | None = None,
    dot_count: int = 0,
) -> Tensor | None:
    """`inputs` are those of `project_backward`, and `update` is y, before, last_post, last_comb and grad_y.

    With it, returns the partial sums [T, splits, dot_count] of the coefficients' gradients.
    """
    (streams, width), mixes = grad_x.shape[-2:], grad_fn.shape[0]
    tokens, tile = grad_x.shape[:-2].numel(), _tile(grad_x, mixes)
    splits = cdiv(width, tile.columns)
    programs, steps = share_rows(tokens, tile, grad_fn.device, splits)
    partials = grad_fn.new_empty(programs, *grad_fn.shape)
    dots = grad_fn.new_empty(tokens, splits, dot_count) if update else None
    _project_backward[(splits, programs)](
        *(*inputs, grad_x, partials, *(update or (None,) * 5), dots, tokens, steps),
        *(dot_count, streams, width, mixes, padded_mixes(mixes), group_size(grad_x), precision(grad_x), tile.stages),
        **tile.options(),
    )
    sum_partials(partials, grad_fn)
    return dots


def project_backward(*tensors: Tensor) -> None:
    *inputs, grad_x, grad_fn = tensors
    launch(inputs, grad_x, grad_fn)
