"""engram_conv, forward: x'ᵢ = xᵢ + gᵢ·v + SiLU(Σₖ tapₖ·uᵢ of k dilations back), reading x, the keys and v once.

RMSNorm(gᵢ·v) is uᵢ·norm_weightᵢ, with uᵢ = sᵢ·v, sᵢ = gᵢ/rmsᵢ and rmsᵢ² = gᵢ²·mean(v²) + eps. A program holds one
stream's rows, and each token adds its share to the sums of the next three in its chain. A program starts three steps
early to fill those sums, so a token's bits do not depend on where its program starts. Rows too wide for one program
take an earlier pass for the gate's dot product and the squares.

`stats` holds s, rms, ∂log s/∂log g, and then three factors that turn the gradient of log g into those of x and the
key. Each three are padded to four, for one load.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import lane_sums, load, quick_sigmoid, store, tile_rows
from nnkit.kernels.triton.engram.conv_chains import (
    STATS,
    add_history,
    history_row,
    if_joined,
    load_pairs,
    normed_taps,
    taps_first,
    unless_masked,
)
from nnkit.kernels.triton.engram.conv_history import conv_history
from nnkit.kernels.triton.engram.conv_links import SEES_HISTORY, conv_links
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, hardware, loop_count, power_of_two


@triton.jit
def _sums_together(terms: tl.tuple) -> tl.tuple:
    """Four terms' sums [ROWS, 1], for the barriers of one."""
    sums = tl.sum(tl.join(tl.join(terms[0], terms[1]), tl.join(terms[2], terms[3])), 1, keep_dims=True)
    first, second = tl.split(sums)
    return tl.split(first) + tl.split(second)


@jit_kernel(do_not_specialize=["tokens"])
def _conv_sums(
    x_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    weight_hidden_ptr: tl.tensor,
    weight_embed_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, stream = tile_rows(tl.program_id(0) // STREAMS, ROWS), tl.program_id(0) % STREAMS
    live, row, kv = token < tokens, token * STREAMS + stream, kv_ptr + token * ((STREAMS + 1) * WIDTH)
    sums = (tl.zeros((ROWS, COLUMNS // 8), tl.float32),) * 4
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        channel, mask = stream * WIDTH + column, live & (column < WIDTH)
        at = tl.broadcast_to(channel, mask.shape)
        weight = load(weight_hidden_ptr + at, mask) * load(weight_embed_ptr + at, mask)
        x, key = load(x_ptr + row * WIDTH + column, mask), load(kv + channel, mask)
        value = load(kv + STREAMS * WIDTH + column, mask)
        terms, earlier, sums = (x * weight * key, x * x, key * key, value * value), sums, ()
        for i in tl.static_range(4):
            sums += (earlier[i] + lane_sums(terms[i]),)
    for i in tl.static_range(4):
        tl.store(sums_ptr + row * 4 + i, tl.sum(sums[i], 1, keep_dims=True), live)


@jit_kernel(do_not_specialize=["tokens", "length", "steps"])
def _conv(
    x_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    weight_hidden_ptr: tl.tensor,
    weight_embed_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    history_ptr: tl.tensor,
    links_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: int,
    length: int,
    steps: int,
    clamp_value: float,
    eps: float,
    norm_eps: float,
    MASKED: tl.constexpr,
    DILATION: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    chain = tile_rows(tl.program_id(1), ROWS)
    first = chain // DILATION * DILATION * steps + chain % DILATION
    stream, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel, inside = stream * WIDTH + column, column < WIDTH
    weight = load(weight_hidden_ptr + channel, inside) * load(weight_embed_ptr + channel, inside)
    taps = normed_taps(norm_weight_ptr, weight_ptr, channel, inside, STREAMS * WIDTH)

    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    ahead = (zeros, zeros, zeros)
    for step in tl.range(-3, steps, num_stages=STAGES):
        token = first + step * DILATION
        live, row = (token >= 0) & (token < tokens), token * STREAMS + stream
        own, kv = live & (token >= first), kv_ptr + token * ((STREAMS + 1) * WIDTH) + column
        x = load_pairs(x_ptr + row * WIDTH + column, live & inside)
        key, value = load_pairs(kv + stream * WIDTH, live & inside), load_pairs(kv + STREAMS * WIDTH, live & inside)
        links = tl.load(links_ptr + token, live, other=0)
        if sums_ptr is None:
            sums = _sums_together((x * weight * key, x * x, key * key, value * value))
        else:
            at = sums_ptr + row * 4
            sums = (load(at, live), load(at + 1, live), load(at + 2, live), load(at + 3, live))
        dot, x_squares, key_squares, value_squares = sums
        rstd_x, rstd_key = tl.rsqrt(x_squares * (1 / WIDTH) + eps), tl.rsqrt(key_squares * (1 / WIDTH) + eps)
        per_dot = rstd_x * rstd_key * WIDTH**-0.5
        z = dot * per_dot
        root = tl.sqrt(tl.maximum(tl.abs(z), clamp_value))
        # The last `z` is 0 or NaN.
        gate = quick_sigmoid(tl.where(z > 0, root, tl.where(z < 0, -root, z)))
        mean_square = gate * gate * value_squares * (1 / WIDTH) + norm_eps
        rstd = tl.rsqrt(mean_square)
        scale = gate * rstd

        slope = tl.where(tl.abs(z) < clamp_value, 0.0, (1 - gate) / (2 * root))
        shrink = slope * z * (1 / WIDTH)
        stats = (scale, mean_square * rstd, norm_eps * rstd * rstd, 0.0)
        stats += (slope * per_dot, shrink * rstd_x * rstd_x, shrink * rstd_key * rstd_key, 0.0)
        for i in tl.static_range(STATS):
            stat = unless_masked(stats[i], links, MASKED)
            tl.store(stats_ptr + row * STATS + i, stat, tl.where(block == 0, own, False))

        scaled, ahead = unless_masked(scale * value, links, MASKED), if_joined(ahead, links)
        total = tl.fma(taps[0], scaled, ahead[0])
        ahead = (tl.fma(taps[1], scaled, ahead[1]), tl.fma(taps[2], scaled, ahead[2]), taps[3] * scaled)
        if history_ptr is not None:  # noqa: SIM102
            if tl.max(links) >= SEES_HISTORY:
                oldest = history_ptr + history_row(token, length, DILATION) * (STREAMS * WIDTH) + channel
                total = add_history(total, oldest, weight_ptr + channel, links, inside, DILATION, STREAMS * WIDTH)
        update = tl.fma(gate, value, total * quick_sigmoid(total))
        store(out_ptr + row * WIDTH + column, x + unless_masked(update, links, MASKED), own & inside)


def _tile(x: Tensor, kv: Tensor) -> Tile:
    columns = min(max(power_of_two(x.shape[-1]), 16), 4096)
    if x.device.type == "cpu":
        # The interpreter's time follows the number of steps, not their size.
        return Tile(16 if columns < 4096 else 4, columns)
    # Wider rows have their sums already, and narrow blocks leave fewer lanes idle.
    columns = columns if x.shape[-1] <= columns else 1024
    # The weights, taps and sums of 4096 columns leave room for only 8 warps, so their loads must run far ahead.
    warps, room = cdiv(columns, 512), (200 if hardware(x.device).large_shared_memory else 56) * 1024
    ahead = min(room // (4096 * (x.itemsize + 2 * kv.itemsize)), 4)
    return Tile(1, columns, warps, stages=1 + ahead, occupancy=8 // warps)


def conv_forward(
    x: Tensor, kv: Tensor, weight_hidden: Tensor, weight_embed: Tensor, norm_weight: Tensor, weight: Tensor, *rest: Any
) -> None:
    dilation, clamp_value, eps, mask, document_ids, history, last_document, norm_eps, save, *outputs = rest
    out, next_history, past, stats, links = outputs
    conv_links(mask, (document_ids, last_document), dilation, links)
    (length, streams, width), tile, taps = x.shape[-3:], _tile(x, kv), taps_first(weight)
    tokens, blocks, sums = links.numel(), cdiv(width, tile.columns), None
    if blocks > 1:
        sums, small = stats.new_empty(tokens, streams, 4), Tile(4, 4096 if x.device.type == "cpu" else 256)
        _conv_sums[(cdiv(tokens, small.rows) * streams,)](
            x, kv, weight_hidden, weight_embed, sums, tokens, streams, width, **small.options()
        )
    # The chains are cut into as many pieces as fill the device once.
    depth, slots = max(cdiv(tokens, dilation), 1), hardware(x.device).multiprocessors * tile.occupancy
    steps = cdiv(depth, max(slots // (streams * blocks) * tile.rows // dilation, 1))
    _conv[(streams * blocks, cdiv(cdiv(depth, steps) * dilation, tile.rows))](
        *(x, kv, weight_hidden, weight_embed, norm_weight, taps, history, links, out, stats, sums),
        *(tokens, length, loop_count(steps), clamp_value, eps, norm_eps),
        *(mask is not None, dilation, streams, width, tile.stages),
        **tile.options(),
    )
    if history is not None:
        conv_history(history, kv, norm_weight, stats, (document_ids, last_document), next_history)
        if save:
            past.copy_(history)
