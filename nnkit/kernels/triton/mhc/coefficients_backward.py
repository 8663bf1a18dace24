"""From the gradients of pre, post and comb to those of the projection, scale and base.

With p = fn·flatten(x), the gradient of x is grad_projection·fn + x_factor·x. The second term comes through rstd.
"""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.gates import sigmoid_slope
from nnkit.kernels.triton.mhc.sinkhorn import balance_backward, matrix_cells, matrix_tile
from nnkit.kernels.triton.partial_sums import launch_over_sums, own_sums
from nnkit.kernels.triton.tiles import cdiv


@jit_kernel(
    do_not_specialize=["tokens"], do_not_specialize_on_alignment=["base_ptr", "grad_comb_ptr", "grad_projection_ptr"]
)
def _coefficients_backward(
    stats_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    base_ptr: tl.tensor,
    grad_pre_ptr: tl.tensor,
    grad_post_ptr: tl.tensor,
    grad_comb_ptr: tl.tensor,
    grad_projection_ptr: tl.tensor,
    x_factor_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: int,
    eps: float,
    ITERS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    SCALES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tile_rows(tl.program_id(0), ROWS)
    live = token < tokens
    stats, grad_projection = stats_ptr + token * (MIXES + 1), grad_projection_ptr + token * MIXES
    partials = partials_ptr + tl.program_id(0).to(tl.int64) * (MIXES + SCALES)
    stream = tl.arange(0, COLUMNS)[None, :]
    rstd = load(stats + MIXES, live)
    along_mix = tl.zeros((ROWS,), tl.float32)

    for part in tl.static_range(1 if grad_post_ptr is None else 2):
        mix_at, mask = part * STREAMS + stream, live & (stream < STREAMS)
        scale, mix = tl.load(scale_ptr + part), load(stats + mix_at, mask)
        if part == 0 and grad_pre_ptr is None:
            grad = tl.zeros_like(mix)
        elif part == 0:
            grad = load(grad_pre_ptr + token * STREAMS + stream, mask)
        else:
            grad = 2 * load(grad_post_ptr + token * STREAMS + stream, mask)
        grad *= sigmoid_slope(scale * mix + load(base_ptr + mix_at, stream < STREAMS))
        along = tl.sum(grad * mix, 1)
        along_mix += scale * along
        tl.store(grad_projection + mix_at, grad * scale * rstd, mask)
        tl.store(partials + mix_at, tl.sum(grad, 0, keep_dims=True), stream < STREAMS)
        tl.store(partials + MIXES + part, tl.sum(along, 0))

    if grad_post_ptr is not None:
        cell, real = matrix_cells(STREAMS, COLUMNS)
        cell_at, cell_mask = 2 * STREAMS + cell, live & real
        scale, cell_mix = tl.load(scale_ptr + 2), load(stats + cell_at, cell_mask)
        cell_grad = load(grad_comb_ptr + token * (STREAMS * STREAMS) + cell, cell_mask)
        cell_grad = balance_backward(
            cell_grad, scale * cell_mix + load(base_ptr + cell_at, real), real, eps, ITERS, COLUMNS
        )
        cell_grad = tl.where(cell_mask, cell_grad, 0.0)
        along = tl.sum(cell_grad * cell_mix, 1)
        along_mix += scale * along
        tl.store(grad_projection + cell_at, cell_grad * scale * rstd, cell_mask)
        tl.store(partials + cell_at, tl.sum(cell_grad, 0, keep_dims=True), real)
        tl.store(partials + MIXES + 2, tl.sum(along, 0))

    tl.store(x_factor_ptr + token, -along_mix[:, None] * rstd * rstd / (STREAMS * WIDTH), live)


@jit_kernel(do_not_specialize=["count"])
def _sum_base_and_scale(
    partials_ptr: tl.tensor,
    count: int,
    grad_base_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor,
    MIXES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column, total = own_sums(partials_ptr, count, WIDTH, ROWS, COLUMNS)
    tl.store(grad_base_ptr + column, total, column < MIXES)
    tl.store(grad_scale_ptr + column - MIXES, total, (column >= MIXES) & (column < WIDTH))


def start_backward(
    stats: Tensor,
    scale: Tensor,
    base: Tensor,
    grads: tuple[Tensor | None, Tensor | None, Tensor | None],
    sizes: tuple[int, int, int],
    eps: float,
    grad_projection: Tensor,
    x_factor: Tensor,
    spare_rows: int = 0,
) -> Tensor:
    """Returns the partial sums for `finish_backward`, which end in `spare_rows` for another kernel to fill."""
    (iters, streams, width), tokens, mixes, scales = sizes, x_factor.numel(), base.shape[0], scale.shape[0]
    tile = matrix_tile(streams)
    programs = cdiv(tokens, tile.rows)
    partials = stats.new_empty(programs + spare_rows, mixes + scales)
    _coefficients_backward[(programs,)](
        *(stats, scale, base, *grads, grad_projection, x_factor, partials, tokens, eps),
        *(iters, streams, width, mixes, scales),
        **tile.options(),
    )
    return partials


def finish_backward(partials: Tensor, grad_scale: Tensor, grad_base: Tensor) -> None:
    launch_over_sums(_sum_base_and_scale, partials, grad_base, grad_scale, grad_base.shape[0])


def coefficients_backward(
    stats: Tensor,
    scale: Tensor,
    base: Tensor,
    grad_pre: Tensor,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    width: int,
    iters: int,
    eps: float,
    grad_projection: Tensor,
    x_factor: Tensor,
    grad_scale: Tensor,
    grad_base: Tensor,
) -> None:
    grads, sizes = (grad_pre, grad_post, grad_comb), (iters, grad_pre.shape[-1], width)
    finish_backward(
        start_backward(stats, scale, base, grads, sizes, eps, grad_projection, x_factor), grad_scale, grad_base
    )
