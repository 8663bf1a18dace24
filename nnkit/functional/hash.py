"""Engram's hash: from a token's last n ids to rows of a table."""

import torch
from torch import Tensor

from nnkit.functional import _checks as check
from nnkit.functional._values import require

# Row ids are int32.
MAX_ROWS = 2**31


def check_engram_hash(ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> None:
    check.tensor("ngram_token_ids", ngram_token_ids, (..., "max_ngram"), dtypes=check.INDICES)
    max_ngram, device = ngram_token_ids.shape[-1], ngram_token_ids.device
    if max_ngram < 2:
        raise ValueError(f"ngram_token_ids: expected at least 2 ids a token, got shape {list(ngram_token_ids.shape)}")
    check.tensor("multipliers", multipliers, ("layers", max_ngram), dtypes=(torch.int64,), device=device)
    layers = multipliers.shape[0]
    check.tensor("vocab_sizes", vocab_sizes, (layers, max_ngram - 1, "heads"), dtypes=check.INDICES, device=device)
    columns = (max_ngram - 1) * vocab_sizes.shape[-1]
    check.tensor("offsets", offsets, (layers, columns), dtypes=check.INDICES, device=device)


def engram_hash(ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> Tensor:
    """The int32 rows [L, ..., (N - 1)·H] of L tables, for n-grams of orders 2 to N with H heads each.

    ngram_token_ids [..., N] holds each token's id t₀, then the ids t₁, t₂, … before it. With the int64
    multipliers a [L, N], vocab_sizes [L, N - 1, H] and offsets [L, (N - 1)·H], column c = (n - 2)·H + h is

        (t₀·a₀ xor … xor tₙ₋₁·aₙ₋₁) mod vocab_sizes[n - 2, h] + offsets[c]

    Products wrap around in int64, and the remainder is never negative.
    """
    check_engram_hash(ngram_token_ids, multipliers, vocab_sizes, offsets)
    sizes = vocab_sizes.long().unsqueeze(1)
    starts = offsets.long().reshape(sizes.shape)
    require(sizes > 0, "vocab_sizes: expected positive sizes")
    require((starts >= 0) & (starts <= MAX_ROWS - sizes), "offsets: expected every column's rows to lie in [0, 2^31)")

    products = (ngram_token_ids.reshape(-1, multipliers.shape[1]) * multipliers.unsqueeze(1)).unbind(-1)
    hashes = [products[0]]
    for product in products[1:]:
        hashes.append(hashes[-1] ^ product)
    rows = torch.stack(hashes[1:], -1).unsqueeze(-1) % sizes.clamp_min(1) + starts
    return rows.int().reshape(offsets.shape[0], *ngram_token_ids.shape[:-1], offsets.shape[1])
