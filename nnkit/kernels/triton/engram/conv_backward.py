"""engram_conv, backward, in one pass. A tile is [chains, streams, columns], and a program walks its chains backwards.

The weights' gradients fill the registers, so several programs share a row. But the gradients of x, the keys and v need
two sums over the whole row: those of log g and log s. So a step has two halves. The first takes a token through the
convolution and posts this program's share of both sums. The second finishes the token of LAG steps ago, whose shares
have all been posted by now, and whose incoming gradient is still in L2.

The kernel is launched twice. The second time only programs that gave up waiting run, which is usually none. They find
every share posted, and give the bits that they would have given.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, quick_sigmoid, store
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
from nnkit.kernels.triton.engram.conv_links import SEES_HISTORY
from nnkit.kernels.triton.engram.conv_shares import MISSING, PATIENCE, as_share, sum_shares
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.partial_sums import launch_over_sums, own_sums
from nnkit.kernels.triton.tiles import Tile, cdiv, hardware, loop_count, power_of_two

# Steps between a token's two halves. Loads run two steps ahead, and the rest is slack between a row's programs.
LAG = tl.constexpr(5)


@triton.jit
def _stream_sums(values: tl.tensor) -> tl.tensor:
    """Sum over the streams. They lie in different warps, where splitting costs a fraction of what `tl.sum` does."""
    values = tl.permute(values, (0, 2, 1))
    for _ in tl.static_range(3):
        if values.shape[2] > 1:
            even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // 2, 2)))
            values = even + odd
    return tl.permute(values, (0, 2, 1))


@triton.jit
def _three(pointers: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Three neighbours for each of the pointers [ROWS, STREAMS, 1], in one load."""
    values = load(pointers[:, :, :, None] + tl.arange(0, 4)[None, None, None, :], mask[:, :, :, None])
    even, odd = tl.split(tl.reshape(values, (pointers.shape[0], pointers.shape[1], 1, 2, 2)))
    first, third = tl.split(even)
    return first, tl.split(odd)[0], third


@jit_kernel(do_not_specialize=["tokens", "length", "steps", "again"])
def _conv_backward(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    weight_hidden_ptr: tl.tensor,
    weight_embed_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    history_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    links_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_kv_ptr: tl.tensor,
    grad_early_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    board_ptr: tl.tensor,
    tokens: int,
    length: int,
    steps: int,
    again: int,
    MASKED: tl.constexpr,
    DILATION: tl.constexpr,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    CHANNELS: tl.constexpr = STREAMS * WIDTH
    # The remainder tells the compiler that `column` needs no mask in whole blocks.
    block = tl.program_id(0) % BLOCKS
    request_ptr = board_ptr + (tl.cast(tokens, tl.int64) * STREAMS + tl.program_id(1)) * BLOCKS + block
    if (again != 0) & (tl.load(request_ptr) == MISSING):
        return
    stream = tl.arange(0, PADDED_STREAMS)[None, :, None]
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    channel, inside = stream * WIDTH + column, (stream < STREAMS) & (column < WIDTH)
    weight = load(weight_hidden_ptr + channel, inside) * load(weight_embed_ptr + channel, inside)
    taps = normed_taps(norm_weight_ptr, weight_ptr, channel, inside, CHANNELS)

    zeros = tl.zeros((ROWS, PADDED_STREAMS, COLUMNS), tl.float32)
    # u of this token and the two before it, and what later tokens have added to the gradient of each.
    window, owed = (zeros, zeros, zeros), (zeros, zeros, zeros)
    grad_taps, grad_weight = (zeros, zeros, zeros, zeros), zeros
    unfinished: tl.tuple = ()
    for _place in tl.static_range(LAG):
        unfinished += (tl.zeros((ROWS, 1, COLUMNS), tl.float32),)
    share = tl.arange(0, SHARES)[None, None, :]
    patience = tl.full((ROWS, PADDED_STREAMS, SHARES), PATIENCE, tl.int32)
    # The chains are laid end to end, so that any number of programs can share them evenly. Each has LAG empty places
    # before its tokens and 3 after them, which keep the loop's three tokens in one chain.
    span, present = tl.cdiv(tokens, DILATION) + LAG + 3, stream < STREAMS
    place = DILATION * span - 1 - (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None, None]) * steps
    last, count = (place % span - LAG) * DILATION + place // span, tl.minimum(steps, place + 1)
    OLDEST: tl.constexpr = -3 * DILATION
    LATE: tl.constexpr = LAG * DILATION
    # Three steps fill `window` and three more `owed`.
    for step in tl.range(-6, steps + LAG, num_stages=STAGES):
        token = last - step * DILATION
        token = tl.where(token < -LATE, token + span * DILATION - 1, token)
        exists, live = _is_within(token + OLDEST, tokens), _is_within(token, tokens) & (step < count)
        own, due = tl.where(step >= 0, live, False), _is_within(token + LATE, tokens) & _is_within(step - LAG, count)
        token = token.to(tl.int64)
        at, kv_at, row = token * CHANNELS + channel, token * (CHANNELS + WIDTH), token * STREAMS + stream
        stats, shares = stats_ptr + row * STATS, board_ptr + row * BLOCKS + share
        # First, because Triton gives the arithmetic the layout of the last load that leads to it.
        late_shares = shares + LATE * STREAMS * BLOCKS
        posted = tl.load(late_shares, due & present & (share < BLOCKS), other=0, volatile=True)

        # Each stream loads its own copy, which then has the layout of the rest.
        value = load_pairs(kv_ptr + kv_at + CHANNELS + column + OLDEST * (CHANNELS + WIDTH), exists & inside)
        oldest_scale = load(stats + OLDEST * STREAMS * STATS, exists & present)
        grad, links = load_pairs(grad_ptr + at, live & inside), tl.load(links_ptr + token, live, other=0)
        scale, rms, per_log_gate = _three(stats, live & present)
        scaled = tl.where(oldest_scale == 0, 0.0, oldest_scale * value) if MASKED else oldest_scale * value
        seen = window + (scaled,)
        total = taps[0] * seen[0]
        for back in tl.static_range(1, 4):
            total = tl.where(links & (1 << back) != 0, tl.fma(taps[back], seen[back], total), total)
        if history_ptr is not None:  # noqa: SIM102
            if tl.max(links) >= SEES_HISTORY:
                early = history_row(token, length, DILATION) * CHANNELS + channel
                total = add_history(total, history_ptr + early, weight_ptr + channel, links, inside, DILATION, CHANNELS)
                grad_early = unless_masked(grad * _silu_slope(total), links, MASKED)
                tl.store(grad_early_ptr + early, grad_early, own & inside & (links >= SEES_HISTORY))
        grad_total = unless_masked(grad * _silu_slope(total), links, MASKED)
        grad_scaled = tl.fma(taps[0], grad_total, owed[0])
        owed = (tl.fma(taps[1], grad_total, owed[1]), tl.fma(taps[2], grad_total, owed[2]), taps[3] * grad_total)
        grad_taps = _add_products(grad_taps, grad_total, seen, tl.where(own, links, 0))
        grad_log_scale = tl.sum(grad_scaled * seen[0], 2, keep_dims=True)
        grad_log_gate = rms * tl.sum(grad * seen[0], 2, keep_dims=True) + per_log_gate * grad_log_scale
        # ∂log s/∂v = -s²·v/d.
        pair = as_share(grad_log_gate, grad_log_scale * scale * scale * (-1 / WIDTH))
        pair = tl.where(links & 1 != 0, pair, 0) if MASKED else pair
        tl.store(shares + (block - block % SHARES), pair, own & present & (share == block % SHARES))
        # The part of v's gradient that needs no sum over the row.
        direct = scale * tl.fma(rms, grad, grad_scaled)

        # The second half, for the token of LAG steps ago.
        at, kv_at = at + LATE * CHANNELS, kv_at + LATE * (CHANNELS + WIDTH)
        late_links = tl.load(links_ptr + token + LATE, due, other=0)
        grad = load_pairs(grad_ptr + at, due & inside)
        x = unless_masked(load_pairs(x_ptr + at, due & inside), late_links, MASKED)
        key = unless_masked(load_pairs(kv_ptr + kv_at + channel, due & inside), late_links, MASKED)
        value = unless_masked(load(kv_ptr + kv_at + CHANNELS + column, due & (column < WIDTH)), late_links, MASKED)
        to_dot, to_x, to_key = _three(stats + LATE * STREAMS * STATS + 4, due & present)
        pull, shrink, patience = sum_shares(posted, late_shares, patience, request_ptr)
        if BLOCKS > SHARES:
            # Rows of over 32768 columns.
            for done in range(SHARES, BLOCKS, SHARES):
                more = tl.load(late_shares + done, due & present & (done + share < BLOCKS), other=0, volatile=True)
                more_pull, more_shrink, patience = sum_shares(more, late_shares + done, patience, request_ptr)
                pull, shrink = pull + more_pull, shrink + more_shrink
        grad_dot = pull * to_dot
        scaled_weight = grad_dot * weight
        store(grad_x_ptr + at, grad + scaled_weight * key - pull * to_x * x, due & inside)
        store(grad_kv_ptr + kv_at + channel, scaled_weight * x - pull * to_key * key, due & inside)
        grad_weight += grad_dot * x * key
        grad_value = tl.fma(_stream_sums(shrink), value, unfinished[0])
        store(grad_kv_ptr + kv_at + CHANNELS + column, grad_value, due & (column < WIDTH))
        window, owed = _pushed(window, scaled), if_joined(owed, links)
        unfinished = _pushed(unfinished, _stream_sums(direct))

    totals = grad_taps + (grad_weight,)
    for i in tl.static_range(5):
        partial = (i * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
        tl.store(partials_ptr + partial * CHANNELS + channel, tl.sum(totals[i], 0, keep_dims=True), inside)


@triton.jit
def _is_within(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(index >= 0, index < count, False)


@triton.jit
def _pushed(queue: tl.tuple, newest: tl.tensor) -> tl.tuple:
    """Without its first value. Triton pipelines no loop that hands a value on unchanged, so this adds 0."""
    result = ()
    for i in tl.static_range(1, len(queue) + 1):
        result += (queue[i] + 0.0 if i < len(queue) else newest,)
    return result


@triton.jit
def _silu_slope(total: tl.tensor) -> tl.tensor:
    sigmoid = quick_sigmoid(total)
    return sigmoid * tl.fma(total, 1.0 - sigmoid, 1.0)


@triton.jit
def _add_products(totals: tl.tuple, factor: tl.tensor, terms: tl.tuple, links: tl.tensor) -> tl.tuple:
    """Add `factor` times each term whose bit is set in `links`."""
    result = ()
    for i in tl.static_range(len(totals)):
        result += (tl.where(links & (1 << i) != 0, tl.fma(factor, terms[i], totals[i]), totals[i]),)
    return result


@jit_kernel(do_not_specialize=["count"])
def _conv_weight_grads(
    partials_ptr: tl.tensor,
    count: int,
    history_grads_ptr: tl.tensor,
    weight_ptrs: tl.tuple,
    grad_ptrs: tl.tuple,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From partials [5, count, WIDTH], which are those of the four normed taps and of the gate's product."""
    hidden_ptr, embed_ptr, norm_ptr, taps_ptr = weight_ptrs
    plane = tl.cast(count, tl.int64) * WIDTH
    column, total = own_sums(partials_ptr + 4 * plane, count, WIDTH, ROWS, COLUMNS)
    mask = column < WIDTH
    store(grad_ptrs[0] + column, total * load(embed_ptr + column, mask), mask)
    store(grad_ptrs[1] + column, total * load(hidden_ptr + column, mask), mask)
    norm_weight, grad_norm = load(norm_ptr + column, mask), 0.0
    for back in tl.static_range(4):
        total = own_sums(partials_ptr + back * plane, count, WIDTH, ROWS, COLUMNS)[1]
        grad_norm = total * load(taps_ptr + column * 4 + 3 - back, mask) + grad_norm
        total *= norm_weight
        if history_grads_ptr is not None and back > 0:
            total += load(history_grads_ptr + (back - 1) * WIDTH + column, mask)
        store(grad_ptrs[3] + column * 4 + 3 - back, total, mask)
    store(grad_ptrs[2] + column, grad_norm, mask)


def _history_grads(grad_early: Tensor, past: Tensor, dilation: int) -> Tensor:
    """What taps 1 to 3 learn from the history, given the gradient of the convolution at each sequence's start."""
    sums = []
    for reach in (dilation, 2 * dilation, 3 * dilation):
        grad = grad_early[..., :reach, :]
        # The gradient is 0 where the history is another document's, whose NaN must stay out.
        sums.append((grad * past[..., -reach:, :]).where(grad != 0, 0.0).flatten(0, -2).sum(0))
    return torch.stack(sums)


def _tile(x: Tensor) -> Tile:
    streams, width = power_of_two(x.shape[-2]), max(power_of_two(x.shape[-1]), 16)
    if x.device.type == "cpu":
        # The interpreter's time follows the number of steps, not their size.
        return Tile(16, width) if width < 4096 else Tile(4, 4096)
    # A warp a stream, so that the sums over columns need no barrier. The registers have room for 8 warps.
    return Tile(1, min(width, 256), warps=streams, stages=3, occupancy=8 // streams)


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
    links: Tensor,
    dilation: int,
    grad_x: Tensor,
    grad_kv: Tensor,
    *weight_grads: Tensor,
) -> None:
    (length, streams, width), tokens, tile = x.shape[-3:], links.numel(), _tile(x)
    blocks, taps = cdiv(width, tile.columns), taps_first(weight)
    # At least a group a chain, because a program goes from one chain to the next only once.
    groups = max(hardware(x.device).multiprocessors * tile.occupancy // blocks, cdiv(dilation, tile.rows))
    steps = loop_count(cdiv(dilation * (cdiv(tokens, dilation) + LAG.value + 3), groups * tile.rows))
    history, grad_early = (past, stats.new_zeros(past.shape)) if past.ndim > 1 else (None, None)
    partials = stats.new_empty(5, groups, streams, width)
    # The shares, and then each program's request to run again.
    board = stats.new_full((tokens * streams + groups, blocks), MISSING.value, dtype=torch.int64)
    for again in range(2):
        _conv_backward[(blocks, groups)](
            *(grad, x, kv, weight_hidden, weight_embed, norm_weight, taps, history, stats, links),
            *(grad_x, grad_kv, grad_early, partials, board, tokens, length, steps, again, mask is not None, dilation),
            *(streams, power_of_two(streams), width, min(max(power_of_two(blocks), 32), 128), tile.stages),
            **tile.options(),
        )
    weights = (weight_hidden, weight_embed, norm_weight, weight)
    history_grads = None if grad_early is None else _history_grads(grad_early, past, dilation)
    launch_over_sums(_conv_weight_grads, partials[0], history_grads, weights, weight_grads)
