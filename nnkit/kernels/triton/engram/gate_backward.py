"""engram_gate, backward, from the saved statistics [T, n, 4]: dot, gate, rstd of x and rstd of the key.

A program takes one stream and sums the gradient of the weights' product over its tokens. The value's
gradient spans the streams, so each stream's program writes one slice of it. The other streams' share of
the incoming gradient is in L2 then, because their programs are reading it too.
"""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.engram.gate import REDUCE, phases, row_totals
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.partial_sums import launch_over_sums, own_sums
from nnkit.kernels.triton.tiles import Tile, cdiv, power_of_two, row_tile, share_rows


@triton.jit
def _unmasked(mask_ptr: tl.tensor, token: tl.tensor, tokens: int) -> tl.tensor:
    return tl.load(mask_ptr + token, token < tokens, other=0) != 0


@jit_kernel(do_not_specialize=["tokens", "steps"])
def _gate_backward(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    weight_hidden_ptr: tl.tensor,
    weight_embed_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_kv_ptr: tl.tensor,
    weight_partials_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: int,
    steps: int,
    clamp_value: float,
    PHASE: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
    PADDED_SLICE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    stream, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slice_column = (block * STREAMS + stream) * SLICE + tl.arange(0, PADDED_SLICE)[None, :]
    in_slice = (tl.arange(0, PADDED_SLICE)[None, :] < SLICE) & (slice_column < WIDTH)
    weight_at = stream * WIDTH + column
    weight = load(weight_hidden_ptr + weight_at, column < WIDTH) * load(weight_embed_ptr + weight_at, column < WIDTH)

    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    if mask_ptr is not None:
        # Read a step ahead, because the other loads wait for it.
        next_unmasked = _unmasked(mask_ptr, tile_rows(tl.program_id(1), ROWS), tokens)
    for step in range(steps):
        token = tile_rows(step * tl.num_programs(1) + tl.program_id(1), ROWS)
        live = token < tokens
        mask, row = live & (column < WIDTH), token * STREAMS + stream
        at, kv_at = row * WIDTH + column, token * ((STREAMS + 1) * WIDTH)
        grad = load(grad_ptr + at, mask)
        # A masked token's inputs may hold NaN, so they are not read.
        unmasked = live
        if mask_ptr is not None:
            unmasked = next_unmasked
            next_unmasked = _unmasked(mask_ptr, token + tl.num_programs(1) * ROWS, tokens)
        wanted = unmasked & (column < WIDTH)
        value = load(kv_ptr + kv_at + STREAMS * WIDTH + column, wanted)
        x = load(x_ptr + at, wanted)
        key = load(kv_ptr + kv_at + stream * WIDTH + column, wanted)
        stats = stats_ptr + row * 4
        dot, gate = load(stats, live), load(stats + 1, live)
        rstd_x, rstd_key = load(stats + 2, live), load(stats + 3, live)
        grad_value = tl.zeros((ROWS, PADDED_SLICE), tl.float32)
        for i in tl.static_range(STREAMS):
            other = token * STREAMS + i
            share = load(grad_ptr + other * WIDTH + slice_column, live & in_slice)
            grad_value = tl.fma(load(stats_ptr + other * 4 + 1, live), share, grad_value)

        grad_gate = row_totals((grad * value,), partials_ptr, row, live, BLOCKS, PHASE)[0]
        if PHASE != REDUCE:
            z = dot * rstd_x * rstd_key * WIDTH**-0.5
            root = tl.sqrt(tl.maximum(tl.abs(z), clamp_value))
            grad_z = tl.where(tl.abs(z) < clamp_value, 0.0, grad_gate * gate * (1 - gate) / (2 * root))
            grad_dot = grad_z * rstd_x * rstd_key * WIDTH**-0.5
            shrink = grad_z * z * (1 / WIDTH)
            scaled_weight = grad_dot * weight
            store(grad_x_ptr + at, grad + (scaled_weight * key - shrink * rstd_x * rstd_x * x), mask)
            grad_key = scaled_weight * x - shrink * rstd_key * rstd_key * key
            store(grad_kv_ptr + kv_at + stream * WIDTH + column, grad_key, mask)
            store(grad_kv_ptr + kv_at + STREAMS * WIDTH + slice_column, grad_value, live & in_slice)
            grad_weight += grad_dot * x * key

    if PHASE != REDUCE:
        weight_partials = weight_partials_ptr + tl.program_id(1).to(tl.int64) * (STREAMS * WIDTH)
        tl.store(weight_partials + weight_at, tl.sum(grad_weight, 0, keep_dims=True), column < WIDTH)


@jit_kernel(do_not_specialize=["count"])
def _sum_weight_grads(
    partials_ptr: tl.tensor,
    count: int,
    weight_hidden_ptr: tl.tensor,
    weight_embed_ptr: tl.tensor,
    grad_hidden_ptr: tl.tensor,
    grad_embed_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column, total = own_sums(partials_ptr, count, WIDTH, ROWS, COLUMNS)
    mask = column < WIDTH
    store(grad_hidden_ptr + column, total * load(weight_embed_ptr + column, mask), mask)
    store(grad_embed_ptr + column, total * load(weight_hidden_ptr + column, mask), mask)


def _tile(x: Tensor) -> Tile:
    columns = min(max(power_of_two(x.shape[-1]), 2048), 8192)
    return row_tile(x.shape[-1], columns, columns, columns // 512, 1, 8192 // columns)


def gate_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    mask: Tensor | None,
    stats: Tensor,
    clamp_value: float,
    grad_x: Tensor,
    grad_kv: Tensor,
    grad_hidden: Tensor,
    grad_embed: Tensor,
) -> None:
    (streams, width), tokens, tile = x.shape[-2:], x.shape[:-2].numel(), _tile(x)
    siblings = streams * cdiv(width, tile.columns)
    programs, steps = share_rows(tokens, tile, x.device, siblings)
    value_slice = 16 * cdiv(width, 16 * siblings)
    weight_partials = stats.new_empty(programs, streams, width)
    launches, partials = phases(x, tile, terms=1)
    for phase in launches:
        _gate_backward[(siblings, programs)](
            *(grad, x, kv, weight_hidden, weight_embed, mask, stats),
            *(grad_x, grad_kv, weight_partials, partials),
            *(tokens, steps, clamp_value, phase, streams, width, value_slice, power_of_two(value_slice)),
            **tile.options(),
        )
    launch_over_sums(_sum_weight_grads, weight_partials, weight_hidden, weight_embed, grad_hidden, grad_embed)
