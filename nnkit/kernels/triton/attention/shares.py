"""Sums over a token's heads of a function of q·key, for its listed keys: attention's shares, or indexer scores."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.attention.keys import listed_keys
from nnkit.kernels.triton.attention.parts import padded, product_options
from nnkit.kernels.triton.device import load
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.product_tiles import ProductTile, add_product
from nnkit.kernels.triton.tiles import cdiv


@jit_kernel(do_not_specialize=["listed", "tokens", "length"])
def _sum_over_heads(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    per_head_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    listed: int,
    tokens: int,
    length: int,
    scale: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Keys are the rows, so that the sum over heads stays within a few threads.
    tiles = tl.cdiv(listed, KEYS)
    token, slot = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)
    key, total = listed_keys(indices_ptr + token * listed, slot, listed, length), tl.zeros((KEYS,), tl.float32)
    if tl.max(key) >= 0:
        starts = keys_ptr + (token // tokens * length + key[:, None]) * WIDTH
        for first_head in range(0, HEADS, COLUMNS):
            head, scores = first_head + tl.arange(0, COLUMNS)[None, :], tl.zeros((KEYS, COLUMNS), tl.float32)
            for start in range(0, WIDTH, DEPTH):
                down, across = start + tl.arange(0, DEPTH)[:, None], start + tl.arange(0, DEPTH)[None, :]
                keys = tl.load(starts + across, (key >= 0)[:, None] & (across < WIDTH), other=0.0)
                q = tl.load(q_ptr + (token * HEADS + head) * WIDTH + down, (head < HEADS) & (down < WIDTH), other=0.0)
                scores = add_product(scores, keys, q, PRECISION)
            own = load(per_head_ptr + token * HEADS + head, head < HEADS)
            terms = tl.exp(scores * scale - own) if SHARES else tl.where(scores < 0, 0.0, scores) * (own * scale)
            total += tl.sum(tl.where(head < HEADS, terms, 0.0), 1)
    tl.store(out_ptr + token * listed + slot, tl.where(key >= 0, total, 0.0), slot < listed)


def _tile(q: Tensor) -> ProductTile:
    heads, width = min(padded(q.shape[-2]), 64), padded(q.shape[-1])
    return ProductTile(128, heads, min(width, 64)) if q.element_size() == 2 else ProductTile(64, heads, 16, stages=2)


def sum_over_heads(
    q: Tensor, keys: Tensor, per_head: Tensor, indices: Tensor, out: Tensor, scale: float, shares: bool
) -> None:
    """Of exp(scale·q·key - per_head) if `shares`, and else of scale·per_head·ReLU(q·key)."""
    (tokens, heads, width), listed, tile = q.shape[-3:], indices.shape[-1], _tile(q)
    arguments = (q, keys, per_head, indices, out, listed, tokens, keys.shape[-2], scale, heads, width, shares)
    _sum_over_heads[(q.shape[:-2].numel() * cdiv(listed, tile.rows),)](
        *arguments, *tile[:3], **product_options(q, tile.warps, tile.stages)
    )


def shares_forward(q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor, out: Tensor) -> None:
    sum_over_heads(q, kv, lse, indices, out, q.shape[-1] ** -0.5, shares=True)
