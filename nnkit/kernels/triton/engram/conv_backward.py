"""engram_conv, backward: a pass for the convolution, and then the gate's own backward, which takes in its results.

With uᵢ = sᵢ·v, the first pass walks each chain from its end. It sums the weights' gradients and writes Σᵢ sᵢ·duᵢ,
the direct part of v's gradient, and per column block Σ uᵢ·duᵢ, the gradient of log sᵢ. A small kernel turns the
latter into the gradients of log gᵢ and, since ∂log sᵢ/∂v = -sᵢ²·v/d, into the rest of v's.
"""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, quick_sigmoid, tile_rows
from nnkit.kernels.triton.engram.conv_chains import (
    SEES_HISTORY,
    chain_tile,
    from_history,
    normed_taps,
    own_chains,
    scaled_value,
    share_chains,
    taps_first,
)
from nnkit.kernels.triton.engram.gate_backward import gate_backward
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.partial_sums import sum_partials
from nnkit.kernels.triton.tiles import Tile, cdiv, power_of_two


@jit_kernel(do_not_specialize=["tokens", "length", "steps"])
def _conv_backward(
    grad_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    history_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    links_ptr: tl.tensor,
    grad_value_ptr: tl.tensor,
    scale_partials_ptr: tl.tensor,
    norm_partials_ptr: tl.tensor,
    weight_partials_ptr: tl.tensor,
    tokens: int,
    length: int,
    steps: int,
    DILATION: tl.constexpr,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, stream, column = own_chains(steps, DILATION, PADDED_STREAMS, ROWS, COLUMNS)
    channel, inside = stream * WIDTH + column, (stream < STREAMS) & (column < WIDTH)
    taps = normed_taps(norm_weight_ptr, weight_ptr, channel, inside, STREAMS * WIDTH)
    scale_partials_ptr += tl.program_id(0).to(tl.int64) * tokens * STREAMS

    zeros = tl.zeros((ROWS, PADDED_STREAMS, COLUMNS), tl.float32)
    # u of this token and the two before it, and what later tokens have added to the gradient of each.
    window, owed = (zeros, zeros, zeros), (zeros, zeros, zeros)
    grad_taps, history_grad_taps = (zeros, zeros, zeros, zeros), (zeros, zeros, zeros)
    # Three steps fill `window` and three more `owed`.
    for step in tl.range(-6, steps, num_stages=STAGES):
        token = first + (steps - 1 - step) * DILATION
        oldest = token - 3 * DILATION
        exists = (oldest >= 0) & (oldest < tokens) & (stream < STREAMS)
        value = load(kv_ptr + (oldest * (STREAMS + 1) + STREAMS) * WIDTH + column, exists & inside)
        oldest_scale = load(norms_ptr + (oldest * STREAMS + stream) * 2, exists)
        live, row = (token < tokens) & (stream < STREAMS), token * STREAMS + stream
        grad = load(grad_ptr + row * WIDTH + column, live & inside)
        scale, links = load(norms_ptr + row * 2, live), tl.load(links_ptr + token, live, other=0)

        # Triton pipelines no loop that hands a value on unchanged. Adding 0 costs what the move would.
        seen, window = (window[0],), (window[1] + 0.0, window[2] + 0.0, scaled_value(oldest_scale, value))
        total = taps[0] * seen[0]
        for back in tl.static_range(1, 4):
            seen += (tl.where(links & (1 << back) != 0, window[back - 1], 0.0),)
            total = tl.fma(taps[back], seen[back], total)
        if history_ptr is not None:
            recalled = (zeros, zeros, zeros)
            if tl.max(links) >= SEES_HISTORY:
                share, recalled = from_history(
                    history_ptr, weight_ptr, links, token, length, channel, inside, DILATION, STREAMS * WIDTH
                )
                total += share
        sigmoid = quick_sigmoid(total)
        slope = sigmoid * tl.fma(total, 1.0 - sigmoid, 1.0)
        grad_total = tl.where(links & 1 != 0, grad * slope, 0.0)

        grad_scaled, joined = tl.fma(taps[0], grad_total, owed[0]), links & 2 != 0
        owed = (
            tl.where(joined, tl.fma(taps[1], grad_total, owed[1]), 0.0),
            tl.where(joined, tl.fma(taps[2], grad_total, owed[2]), 0.0),
            tl.where(joined, taps[3] * grad_total, 0.0),
        )
        if step >= 0:
            grad_taps = _add_products(grad_taps, grad_total, seen)
            if history_ptr is not None:
                history_grad_taps = _add_products(history_grad_taps, grad_total, recalled)
            tl.store(scale_partials_ptr + row, tl.sum(grad_scaled * seen[0], 2, keep_dims=True), live)
            grad_value = tl.sum(scale * grad_scaled, 1, keep_dims=True)
            tl.store(grad_value_ptr + token * WIDTH + column, grad_value, (token < tokens) & (column < WIDTH))

    at = tl.program_id(1).to(tl.int64) * (STREAMS * WIDTH) + channel
    norm_weight, grad_norm = load(norm_weight_ptr + channel, inside), 0.0
    for back in tl.static_range(4):
        grad_tap = tl.sum(grad_taps[back], 0, keep_dims=True)
        grad_norm = grad_tap * load(weight_ptr + (3 - back) * STREAMS * WIDTH + channel, inside) + grad_norm
        grad_tap *= norm_weight
        if history_ptr is not None and back > 0:
            grad_tap += tl.sum(history_grad_taps[back - 1], 0, keep_dims=True)
        tl.store(weight_partials_ptr + at * 4 + (3 - back), grad_tap, inside)
    tl.store(norm_partials_ptr + at, grad_norm, inside)


@triton.jit
def _add_products(totals: tl.tuple, factor: tl.tensor, terms: tl.tuple) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(totals)):
        result += (tl.fma(factor, terms[i], totals[i]),)
    return result


@jit_kernel(do_not_specialize=["tokens"])
def _norm_backward(
    scale_partials_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    extra_rows_ptr: tl.tensor,
    tokens: int,
    BLOCKS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, stream = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    live, row = (token < tokens) & (stream < STREAMS), token * STREAMS + stream
    grad_log_scale = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in tl.range(BLOCKS, loop_unroll_factor=16):
        grad_log_scale += load(scale_partials_ptr + tl.cast(block, tl.int64) * tokens * STREAMS + row, live)
    scale, extras = load(norms_ptr + row * 2, live), extra_rows_ptr + token * (STREAMS + 1)
    tl.store(extras + stream, grad_log_scale * load(norms_ptr + row * 2 + 1, live), live)
    shrink = tl.sum(grad_log_scale * scale * scale, 1, keep_dims=True)
    tl.store(extras + STREAMS, shrink * (-1 / WIDTH), token < tokens)


def _tile(x: Tensor) -> Tile:
    # One warp a program, so that the sums over columns and over streams need no barrier.
    return chain_tile(x, Tile(1, 64, warps=1, stages=3, occupancy=16))


def conv_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    past: Tensor,
    stats: Tensor,
    norms: Tensor,
    links: Tensor,
    dilation: int,
    clamp_value: float,
    *grads: Tensor,
) -> None:
    (length, streams, width), tokens, tile = x.shape[-3:], links.numel(), _tile(x)
    *gate_grads, grad_norm, grad_weight = grads
    (blocks, groups), steps = share_chains(x, dilation, tile)
    extra_value, extra_rows = stats.new_empty(tokens, width), stats.new_empty(tokens, streams + 1)
    scale_partials = stats.new_empty(blocks, tokens, streams)
    norm_partials, weight_partials = stats.new_empty(groups, streams, width), stats.new_empty(groups, streams, width, 4)
    _conv_backward[(blocks, groups)](
        *(grad, kv, norm_weight, taps_first(weight), past if past.ndim > 1 else None, norms, links),
        *(extra_value, scale_partials, norm_partials, weight_partials, tokens, length, steps),
        *(dilation, streams, power_of_two(streams), width, tile.stages),
        **tile.options(),
    )
    sum_partials(norm_partials, grad_norm)
    sum_partials(weight_partials, grad_weight)
    small = Tile(128 // power_of_two(streams), power_of_two(streams))
    _norm_backward[(cdiv(tokens, small.rows),)](
        scale_partials, norms, extra_rows, tokens, blocks, streams, width, **small.options()
    )
    gate_backward(
        *(grad, x, kv, weight_hidden, weight_embed, mask, stats, clamp_value),
        *(*gate_grads, extra_value, extra_rows),
    )
