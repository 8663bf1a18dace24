"""The indexer's scores of listed keys. As in attention, the keys' gradient is rows that are then summed by key."""

import torch
from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.attention.keys import last_listed, listed_keys
from nnkit.kernels.triton.attention.parts import own_heads, part_at, product_options, products
from nnkit.kernels.triton.attention.row_sums import add_rows, blank_rows, chunks
from nnkit.kernels.triton.attention.shares import sum_over_heads
from nnkit.kernels.triton.attention.sparse_attention import tile_for
from nnkit.kernels.triton.device import load, loop_bound, narrow, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.product_tiles import add_product
from nnkit.kernels.triton.tiles import cdiv


@jit_kernel(do_not_specialize=["listed", "tokens", "length"])
def _indexer_scores_backward(
    grad_ptr: tl.tensor,
    q_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    listed: int,
    tokens: int,
    length: int,
    scale: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    token, _, row = own_heads(HEADS, ROWS)
    first_key, first_row = token // tokens * length, tl.program_id(0).to(tl.int64) * listed
    pointers, mask = part_at(q_ptr, row, WIDTH, WIDTH)
    q, weights = tl.load(pointers, mask, other=0.0), load(weights_ptr + row, row >= 0)
    indices_ptr += token * listed
    tiles = (tl.max(last_listed(indices_ptr, tl.arange(0, 512), listed, length)) + KEYS) // KEYS
    grad_q, grad_weights = tl.zeros(q.shape, tl.float32), tl.zeros((ROWS,), tl.float32)
    for tile in range(loop_bound(tiles)):
        slot = tile * KEYS + tl.arange(0, KEYS)
        key = listed_keys(indices_ptr, slot, listed, length)
        source, present = part_at(keys_ptr + first_key * WIDTH, key, WIDTH, WIDTH)
        keys, grad = tl.load(source, present, other=0.0), load(grad_ptr + token * listed + slot, slot < listed)
        scores = products((q,), (keys,), PRECISION)
        passed = tl.where(scores > 0, grad[None, :], 0.0)
        grad_weights += tl.sum(passed * scores, 1)
        # Scaled only after the products, or a small gradient would vanish in float16.
        grad_scores = narrow(passed * weights[:, None], q.dtype)
        grad_q = add_product(grad_q, grad_scores, keys, PRECISION)
        rows = add_product(tl.zeros(keys.shape, tl.float32), tl.trans(grad_scores), q, PRECISION)
        store(part_at(rows_ptr + first_row * WIDTH, slot, WIDTH, WIDTH)[0], rows * scale, present)
        tl.store(ids_ptr + first_row + slot, first_key + key, key >= 0)
    store(part_at(grad_q_ptr, row, WIDTH, WIDTH)[0], grad_q * scale, mask)
    store(grad_weights_ptr + row, grad_weights * scale, row >= 0)


def indexer_scores_forward(q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor, out: Tensor) -> None:
    sum_over_heads(q, keys, weights, indices, out, q.shape[-2:].numel() ** -0.5, shares=False)


def indexer_scores_backward(
    grad: Tensor,
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    indices: Tensor,
    grad_q: Tensor,
    grad_keys: Tensor,
    grad_weights: Tensor,
) -> None:
    (heads, width), listed, tile = q.shape[-2:], indices.shape[-1], tile_for(q, q.shape[-1], 3)
    blocks, totals = cdiv(heads, tile.rows), keys.new_zeros(keys.shape, dtype=torch.float32)
    constants = ((heads * width) ** -0.5, heads, width, tile.rows, tile.columns)
    size, per_token = (
        blocks * listed * (width + 16) * q.element_size(),
        (grad, q, weights, indices, grad_q, grad_weights),
    )
    for (own_keys, sums), chunk in chunks((keys, totals), per_token, size):
        programs, tokens = chunk[0].shape[:2].numel() * blocks, chunk[0].shape[1]
        rows, ids = blank_rows(sums, programs * listed, q.dtype)
        arguments = (*chunk, own_keys, rows, ids, listed, tokens, keys.shape[-2], *constants)
        _indexer_scores_backward[(programs,)](*arguments, **product_options(q, tile.warps, tile.stages))
        add_rows(rows, ids, sums)
        del arguments, rows, ids
    grad_keys.copy_(totals)
