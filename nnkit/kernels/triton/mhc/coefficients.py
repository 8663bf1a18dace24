"""From the projection's partial sums to pre, post and comb. A head has only pre.

`stats` [T, mixes + 1] keeps what backward needs: the normalised projection, then rstd.
"""

import triton
import triton.language as tl
from torch import Tensor

from nnkit.kernels.triton.device import load, sigmoid, tile_rows
from nnkit.kernels.triton.launch import cdiv
from nnkit.kernels.triton.mhc.project import project
from nnkit.kernels.triton.mhc.sinkhorn import balance, matrix_cells, matrix_tile


@triton.jit
def _total(partials: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr, MIXES: tl.constexpr) -> tl.tensor:
    total = load(partials, mask)
    for split in tl.static_range(1, SPLITS):
        total += load(partials + split * (MIXES + 1), mask)
    return total


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["base_ptr", "comb_ptr"])
def _coefficients(
    partials_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    base_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    post_ptr: tl.tensor,
    comb_ptr: tl.tensor,
    tokens: int,
    eps: float,
    norm_eps: float,
    ITERS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tile_rows(tl.program_id(0), ROWS)
    live = token < tokens
    partials, stats = partials_ptr + token * (SPLITS * (MIXES + 1)), stats_ptr + token * (MIXES + 1)
    stream = tl.arange(0, COLUMNS)[None, :]
    mask = live & (stream < STREAMS)
    cell, real = matrix_cells(STREAMS, COLUMNS)
    cell_mask = live & real

    # Every load comes before the first store, so that their latencies overlap.
    squares = _total(partials + MIXES, live, SPLITS, MIXES)
    pre_mix = _total(partials + stream, mask, SPLITS, MIXES)
    if post_ptr is not None:
        post_mix = _total(partials + STREAMS + stream, mask, SPLITS, MIXES)
        comb_mix = _total(partials + 2 * STREAMS + cell, cell_mask, SPLITS, MIXES)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(squares / (STREAMS * WIDTH) + norm_eps))

    if post_ptr is not None:
        post_mix *= rstd
        comb_mix *= rstd
        post_logit = tl.load(scale_ptr + 1) * post_mix + load(base_ptr + STREAMS + stream, stream < STREAMS)
        comb_logit = tl.load(scale_ptr + 2) * comb_mix + load(base_ptr + 2 * STREAMS + cell, real)
    pre_mix *= rstd
    pre_logit = tl.load(scale_ptr) * pre_mix + load(base_ptr + stream, stream < STREAMS)

    tl.store(stats + MIXES, rstd, live)
    tl.store(stats + stream, pre_mix, mask)
    tl.store(pre_ptr + token * STREAMS + stream, sigmoid(pre_logit) + eps, mask)
    if post_ptr is not None:
        tl.store(stats + STREAMS + stream, post_mix, mask)
        tl.store(stats + 2 * STREAMS + cell, comb_mix, cell_mask)
        tl.store(post_ptr + token * STREAMS + stream, 2 * sigmoid(post_logit), mask)
        comb = balance(comb_logit, real, eps, ITERS, COLUMNS)
        tl.store(comb_ptr + token * (STREAMS * STREAMS) + cell, comb, cell_mask)


def finish_coefficients(
    partials: Tensor,
    width: int,
    scale: Tensor,
    base: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
    stats: Tensor,
    pre: Tensor,
    post: Tensor | None,
    comb: Tensor | None,
) -> None:
    (tokens, splits, _), streams = partials.shape, pre.shape[-1]
    tile = matrix_tile(streams)
    _coefficients[(cdiv(tokens, tile.rows),)](
        *(partials, scale, base, stats, pre, post, comb, tokens, eps, norm_eps),
        *(iters, streams, width, base.shape[0], splits),
        **tile.options(),
    )


def coefficients_forward(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
    stats: Tensor,
    pre: Tensor,
    post: Tensor,
    comb: Tensor,
) -> None:
    finish_coefficients(project(x, fn), x.shape[-1], scale, base, iters, eps, norm_eps, stats, pre, post, comb)


def head_forward(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float, stats: Tensor, pre: Tensor
) -> None:
    finish_coefficients(project(x, fn), x.shape[-1], scale, base, 0, eps, norm_eps, stats, pre, None, None)
