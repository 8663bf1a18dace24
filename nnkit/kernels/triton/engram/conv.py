"""engram_conv's second pass: x'ᵢ = xᵢ + gᵢ·v + SiLU(Σₖ tapₖ·sᵢ·v of k dilations back), reading x and v once.

Each token adds its share to the sums of the next three in its chain. A program starts three steps early to
fill those sums, so a token's bits do not depend on where its program starts.
"""

from typing import Any

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, quick_sigmoid, store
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
from nnkit.kernels.triton.engram.conv_history import conv_history
from nnkit.kernels.triton.engram.conv_statistics import conv_statistics
from nnkit.kernels.triton.engram.gate import gate_forward
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, power_of_two


@jit_kernel(do_not_specialize=["tokens", "length", "steps"])
def _conv(
    x_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    history_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    links_ptr: tl.tensor,
    out_ptr: tl.tensor,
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

    zeros = tl.zeros((ROWS, PADDED_STREAMS, COLUMNS), tl.float32)
    next_1, next_2, next_3 = zeros, zeros, zeros
    for step in tl.range(-3, steps, num_stages=STAGES):
        token = first + step * DILATION
        live = (token >= 0) & (token < tokens) & (stream < STREAMS)
        own, row = live & (token >= first) & inside, token * STREAMS + stream
        x = load(x_ptr + row * WIDTH + column, own)
        value = load(kv_ptr + (token * (STREAMS + 1) + STREAMS) * WIDTH + column, live & inside)
        gate, scale = load(stats_ptr + row * 4 + 1, live), load(norms_ptr + row * 2, live)
        links = tl.load(links_ptr + token, live, other=0)

        scaled, joined = scaled_value(scale, value), links & 2 != 0
        total = tl.fma(taps[0], scaled, tl.where(joined, next_1, 0.0))
        next_1 = tl.fma(taps[1], scaled, tl.where(joined, next_2, 0.0))
        next_2 = tl.fma(taps[2], scaled, tl.where(joined, next_3, 0.0))
        next_3 = taps[3] * scaled
        if history_ptr is not None:  # noqa: SIM102
            if tl.max(links) >= SEES_HISTORY:
                total += from_history(
                    history_ptr, weight_ptr, links, token, length, channel, inside, DILATION, STREAMS * WIDTH
                )[0]
        update = tl.fma(gate, value, total * quick_sigmoid(total))
        store(out_ptr + row * WIDTH + column, x + tl.where(links & 1 != 0, update, 0.0), own)


def _tile(x: Tensor) -> Tile:
    return chain_tile(x, Tile(1, 256, warps=4, stages=4, occupancy=10))


def conv_forward(
    x: Tensor, kv: Tensor, weight_hidden: Tensor, weight_embed: Tensor, norm_weight: Tensor, weight: Tensor, *rest: Any
) -> None:
    dilation, clamp_value, eps, mask, document_ids, history, last_document, norm_eps, save, *outputs = rest
    out, next_history, past, stats, norms, links = outputs
    gate_forward(x, kv, weight_hidden, weight_embed, clamp_value, eps, mask, True, None, stats)
    conv_statistics(kv, (mask, document_ids, last_document), stats, norms, links, dilation, norm_eps)
    if history is not None:
        conv_history(history, kv, norm_weight, norms, (document_ids, last_document), next_history)
        if save:
            past.copy_(history)
    (length, streams, width), tile = x.shape[-3:], _tile(x)
    grid, steps = share_chains(x, dilation, tile)
    _conv[grid](
        *(x, kv, norm_weight, taps_first(weight), history, stats, norms, links, out, links.numel(), length, steps),
        *(dilation, streams, power_of_two(streams), width, tile.stages),
        **tile.options(),
    )
