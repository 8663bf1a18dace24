"""Attention's backward pass, a chunk of tokens at a time, without atomics.

The first kernel gives the queries' gradient, and leaves each pair's dS and P as *factors*
[token, slot, 2 · padded heads]. `key_rows` multiplies them out, and `add_rows` sums the rows by key.
"""

import torch
from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.attention import hopper
from nnkit.kernels.triton.attention.key_rows import listed_rows, ranged_rows, ranged_rows_per_token
from nnkit.kernels.triton.attention.keys import (
    LOG2_E,
    factor_gain,
    first_slot,
    last_listed,
    open_view,
    ranged_tiles,
    tile_keys,
)
from nnkit.kernels.triton.attention.parts import load_parts, own_heads, part_at, product_options, products
from nnkit.kernels.triton.attention.row_sums import add_rows, blank_rows, chunks
from nnkit.kernels.triton.attention.sparse_attention import tile_for
from nnkit.kernels.triton.device import load, loop_bound, narrow, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.partial_sums import sum_partials
from nnkit.kernels.triton.product_tiles import add_product
from nnkit.kernels.triton.tiles import cdiv

_SHORT_RANGE = 256


@jit_kernel(do_not_specialize=["ranges", "listed", "tokens", "length", "reach", "slots"])
def _attend_backward(
    q_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    grad_sinks_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    ranges: int,
    indices_ptr: tl.tensor,
    listed: int,
    tokens: int,
    length: int,
    scale: float,
    reach: int,
    slots: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = (HEADS + ROWS - 1) // ROWS * ROWS
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty
    # Then q and dO are loaded in turn, as a small shared memory would not hold both.
    IS_LARGE: tl.constexpr = tl.float32 == DTYPE and WIDTH > 256
    token, head, row = own_heads(HEADS, ROWS)
    kv_ptr += token // tokens * length * WIDTH
    q, grad = load_parts(q_ptr, row, WIDTH, VALUES), load_parts(grad_ptr, row, VALUES, VALUES)
    mean = tl.sum(load_parts(out_ptr, row, VALUES, VALUES)[0].to(tl.float32) * grad[0].to(tl.float32), 1)
    lse = load(lse_ptr + row, row >= 0)
    sink = load(sinks_ptr + head, head < HEADS)
    tl.store(grad_sinks_ptr + row, tl.where(sink > -float("inf"), -tl.exp(sink - lse) * mean, 0.0), row >= 0)

    view = open_view(ranges_ptr, ranges, indices_ptr, listed, length, token, KEYS)
    tiles = ranged_tiles(view) + (tl.max(last_listed(view[2], tl.arange(0, 512), listed, length)) + KEYS) // KEYS
    totals = ()
    for i in tl.static_range(len(q)):
        totals += (tl.zeros(q[i].shape, tl.float32),)
    for tile in range(loop_bound(tiles)):
        keys = load_parts(kv_ptr, tile_keys(view, tile, tl.arange(0, KEYS)), WIDTH, VALUES)
        # A missing key is zeros and its factors are never read, so its share need only be finite.
        exponent = (
            products(load_parts(q_ptr, row, WIDTH, VALUES) if IS_LARGE else q, keys, PRECISION) * scale - lse[:, None]
        ) * LOG2_E
        shares = tl.exp2(tl.where(exponent > 0, 0.0, exponent)) * factor_gain(DTYPE)
        slopes = products(load_parts(grad_ptr, row, VALUES, VALUES) if IS_LARGE else grad, keys, PRECISION)
        grad_scores = narrow(shares * scale * (slopes - mean[:, None]), DTYPE)
        slot = token * slots + first_slot(view, tile, ranges, reach, KEYS) + tl.arange(0, KEYS)
        factors = factors_ptr + slot[None, :] * (2 * PADDED) + (head // 8 * 16 + head % 8)[:, None]
        tl.store(factors, grad_scores)
        tl.store(factors + 8, narrow(shares, DTYPE))
        added = ()
        for i in tl.static_range(len(keys)):
            added += (add_product(totals[i], grad_scores, keys[i], PRECISION),)
        totals = added
    for i in tl.static_range(len(totals)):
        target, inside = part_at(grad_q_ptr + i * VALUES, row, WIDTH, WIDTH - VALUES if i else VALUES)
        store(target, totals[i] * (1 / factor_gain(DTYPE)), inside)


def attend_backward(
    grad: Tensor,
    q: Tensor,
    kv: Tensor,
    sinks: Tensor,
    indices: Tensor,
    ranges: Tensor,
    max_range: int,
    scale: float,
    out: Tensor,
    lse: Tensor,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_sinks: Tensor,
) -> None:
    (heads, width), value_dim, length = q.shape[-2:], out.shape[-1], kv.shape[-2]
    listed, fused, tile = indices.shape[-1], hopper.takes(q, value_dim), tile_for(q, value_dim, 2)
    blocks, padded_heads = cdiv(heads, 64), cdiv(heads, 64 if fused else tile.rows) * (64 if fused else tile.rows)
    # Whole tiles. Hopper's kernel makes the listed keys' rows itself, for each 64 heads.
    reach, whole = cdiv(max_range, 64) * 64, cdiv(listed, 64) * 64
    ranged = ranges.shape[-2] * reach
    # There, a short range's rows cost less than a second pass over q and dO.
    factored = ranged > 0 and not (fused and reach <= _SHORT_RANGE)
    slots = (ranged if factored else 0) + (0 if fused else whole)
    own_rows = (whole + (0 if factored else ranged)) * (blocks if fused else 1)
    size = slots * 2 * padded_heads + (own_rows + factored * ranged_rows_per_token(ranges, max_range)) * (width + 16)
    totals, sink_parts = kv.new_zeros(kv.shape, dtype=torch.float32), lse.new_empty(lse.shape)

    per_token = (q, grad, out, lse, grad_q, sink_parts, indices, ranges)
    for (keys, sums), chunk in chunks((kv, totals), per_token, size * q.element_size()):
        own_q, own_grad, *_, own_indices, own_ranges = chunk
        count, tokens = own_indices.shape[:2].numel(), own_indices.shape[1]
        factors = q.new_empty(count, slots, 2 * padded_heads)
        rows, ids = blank_rows(sums, count * own_rows, q.dtype)
        view = (own_ranges, ranges.shape[-2], own_indices, listed, tokens, length, scale, reach, slots)
        arguments = (*chunk[:4], keys, sinks, *chunk[4:6], factors, *view)
        if fused:
            hopper.backward(count, heads, *arguments, rows, ids)
        else:
            constants = (heads, width, value_dim, tile.rows, tile.columns)
            options = product_options(q, tile.warps, tile.stages)
            _attend_backward[(count * cdiv(heads, tile.rows),)](*arguments, *constants, **options)
            listed_rows(own_q, own_grad, factors, own_indices, length, rows, ids)
        add_rows(rows, ids, sums, shuffled=fused)
        del rows, ids
        if factored:
            add_rows(*ranged_rows(own_q, own_grad, factors, own_ranges, max_range, reach, sums), sums)
        del arguments, factors
    grad_kv.copy_(totals)
    sum_partials(sink_parts.view(-1, heads), grad_sinks)
