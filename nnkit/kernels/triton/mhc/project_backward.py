"""The whole gradient of the streams in one write, and fn's gradient from the same tiles of x.

    grad_xᵢ = grad_projection·fnᵢ + x_factor·xᵢ + preᵢ·grad_mixed + Σⱼ comb[i, j]·grad_outⱼ

A program keeps a few columns of fn and of its gradient, and walks over the tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.launch import Tile, cdiv, hardware, share_rows
from nnkit.kernels.triton.mhc.products import add_product, back_project, padded_mixes, precision, split_wide
from nnkit.kernels.triton.mhc.streams import add_unmixed, load_coefficients, load_each, zeros_each
from nnkit.kernels.triton.partial_sums import sum_partials


@triton.jit(do_not_specialize=["tokens", "steps"])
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
    tokens: int,
    steps: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    PADDED_MIXES: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mix = tl.arange(0, PADDED_MIXES)[None, :]
    fn_at, fn_mask = mix * (STREAMS * WIDTH) + column[:, None], (mix < MIXES) & (column < WIDTH)[:, None]
    # With more streams, a program's share of fn does not fit on the chip.
    KEEPS_FN: tl.constexpr = STREAMS <= 4
    if grad_x_ptr is not None and KEEPS_FN:
        kept_fn = load_each(fn_ptr + fn_at, fn_mask, STREAMS, WIDTH)

    grad_fn = zeros_each(STREAMS, COLUMNS, PADDED_MIXES)
    for step in tl.range(steps, num_stages=STAGES):
        token = tile_rows(step * tl.num_programs(1) + tl.program_id(1), ROWS)
        live = token < tokens
        at, mask = token * (STREAMS * WIDTH) + column[None, :], live & (column < WIDTH)[None, :]
        grad_projection = load(grad_projection_ptr + token * MIXES + mix, live & (mix < MIXES))
        if grad_x_ptr is not None:
            through_fn = ()
            for i in tl.static_range(STREAMS):
                fn = kept_fn[i] if KEEPS_FN else load(fn_ptr + fn_at + i * WIDTH, fn_mask)
                through_fn += (back_project(grad_projection, fn, PRECISION),)
            x_factor = load(x_factor_ptr + token, live)
        x = ()
        for i in tl.static_range(STREAMS):
            x += (tl.load(x_ptr + at + i * WIDTH, mask, other=0.0),)
        if grad_mixed_ptr is not None:
            grad_mixed = load(grad_mixed_ptr + token * WIDTH + column[None, :], mask)
            pre = load_coefficients(pre_ptr, token, live, STREAMS)
        if grad_out_ptr is not None:
            grad_out = load_each(grad_out_ptr + at, mask, STREAMS, WIDTH)
            comb = load_coefficients(comb_ptr, token, live, STREAMS * STREAMS)

        if grad_x_ptr is not None:
            for i in tl.static_range(STREAMS):
                grad_x = tl.fma(x_factor, x[i].to(tl.float32), through_fn[i])
                if grad_mixed_ptr is not None:
                    grad_x = tl.fma(pre[i], grad_mixed, grad_x)
                if grad_out_ptr is not None:
                    grad_x = add_unmixed(grad_x, grad_out, comb, i)
                store(grad_x_ptr + at + i * WIDTH, grad_x, mask)
        halves = split_wide(grad_projection, x_ptr.dtype.element_ty)
        updated = ()
        for i in tl.static_range(STREAMS):
            updated += (add_product(grad_fn[i], tl.trans(x[i]), halves, PRECISION),)
        grad_fn = updated

    partials = partials_ptr + tl.program_id(1).to(tl.int64) * (MIXES * STREAMS * WIDTH)
    for i in tl.static_range(STREAMS):
        tl.store(partials + fn_at + i * WIDTH, grad_fn[i], fn_mask)


def _tile(x: Tensor, mixes: int, writes_grad_x: bool) -> Tile:
    if x.dtype != torch.bfloat16 or x.shape[-2] > 4 or not hardware(x.device).roomy:
        return Tile(16, 32 if mixes <= 32 else 16, 4 if mixes <= 16 else 8, 1, 2)
    return Tile(32, 64, 4, 2, 2) if writes_grad_x else Tile(64, 64, 4, 2, 2)


def project_backward(
    x: Tensor,
    grad_projection: Tensor,
    fn: Tensor | None,
    x_factor: Tensor | None,
    pre: Tensor | None,
    grad_mixed: Tensor | None,
    comb: Tensor | None,
    grad_out: Tensor | None,
    grad_x: Tensor | None,
    grad_fn: Tensor,
) -> None:
    (streams, width), mixes = x.shape[-2:], grad_fn.shape[0]
    tokens, tile = x.shape[:-2].numel(), _tile(x, mixes, grad_x is not None)
    blocks = cdiv(width, tile.columns)
    programs, steps = share_rows(tokens, tile, x.device, blocks)
    partials = grad_fn.new_empty(programs, *grad_fn.shape)
    _project_backward[(blocks, programs)](
        *(x, grad_projection, fn, x_factor, pre, grad_mixed, comb, grad_out, grad_x, partials, tokens, steps),
        *(streams, width, mixes, padded_mixes(mixes), precision(x), tile.stages),
        **tile.options(),
    )
    sum_partials(partials, grad_fn)


def project_weight_grad(x: Tensor, grad_projection: Tensor, grad_fn: Tensor) -> None:
    project_backward(x, grad_projection, None, None, None, None, None, None, None, grad_fn)
