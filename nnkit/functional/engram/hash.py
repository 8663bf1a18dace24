"""Engram's hash: from a token's last n ids to rows of a table."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._checks import checked_ids, require
from nnkit.functional.engram.look_back import look_back

# Row ids are int32.
MAX_ROWS = 2**31
# In a history, a position that no n-gram reaches past.
DEAD = -1


def _check_constants(max_ngram: int, device: torch.device, multipliers: Tensor, sizes: Tensor, offsets: Tensor) -> None:
    check.tensor("multipliers", multipliers, ("layers", max_ngram), dtypes=(torch.int64,), device=device)
    layers = multipliers.shape[0]
    check.tensor("vocab_sizes", sizes, (layers, max_ngram - 1, "heads"), dtypes=check.INDICES, device=device)
    check.tensor("offsets", offsets, (layers, (max_ngram - 1) * sizes.shape[-1]), dtypes=check.INDICES, device=device)


def check_engram_hash(ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> None:
    check.tensor("ngram_token_ids", ngram_token_ids, (..., "max_ngram"), dtypes=check.INDICES)
    if ngram_token_ids.shape[-1] < 2:
        raise ValueError(f"ngram_token_ids: expected at least 2 ids a token, got shape {list(ngram_token_ids.shape)}")
    _check_constants(ngram_token_ids.shape[-1], ngram_token_ids.device, multipliers, vocab_sizes, offsets)


def require_valid_columns(vocab_sizes: Tensor, offsets: Tensor) -> None:
    sizes, starts = vocab_sizes.long().flatten(1), offsets.long()
    require(sizes > 0, "vocab_sizes: expected positive sizes")
    require((starts >= 0) & (starts <= MAX_ROWS - sizes), "offsets: expected every column's rows to lie in [0, 2^31)")


def engram_offsets(vocab_sizes: Tensor) -> Tensor:
    """The int32 `offsets` [L, (N - 1)·H] that lay each layer's columns of `vocab_sizes` [L, N - 1, H] end to end."""
    check.tensor("vocab_sizes", vocab_sizes, ("layers", "orders", "heads"), dtypes=check.INDICES)
    sizes = vocab_sizes.long().flatten(1)
    require(sizes > 0, "vocab_sizes: expected positive sizes")
    # The clamp keeps a sum of huge sizes from wrapping around.
    ends = sizes.clamp(max=MAX_ROWS + 1).cumsum(1)
    require(ends <= MAX_ROWS, "vocab_sizes: expected at most 2^31 rows in all the columns of a layer")
    return (ends - sizes).int()


def engram_hash(ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> Tensor:
    """The int32 rows [L, ..., (N - 1)·H] of L tables, for n-grams of orders 2 to N with H heads each.

    ngram_token_ids [..., N] holds each token's id t₀, then the ids t₁, t₂, … before it. With the int64
    multipliers a [L, N], vocab_sizes [L, N - 1, H] and offsets [L, (N - 1)·H], column c = (n - 2)·H + h is

        (t₀·a₀ xor … xor tₙ₋₁·aₙ₋₁) mod vocab_sizes[n - 2, h] + offsets[c]

    Products wrap around in int64, and the remainder is never negative.
    """
    check_engram_hash(ngram_token_ids, multipliers, vocab_sizes, offsets)
    require_valid_columns(vocab_sizes, offsets)
    sizes = vocab_sizes.long().unsqueeze(1)
    products = (ngram_token_ids.reshape(-1, multipliers.shape[1]) * multipliers.unsqueeze(1)).unbind(-1)
    hashes = [products[0]]
    for product in products[1:]:
        hashes.append(hashes[-1] ^ product)
    rows = torch.stack(hashes[1:], -1).unsqueeze(-1) % sizes.clamp_min(1) + offsets.long().reshape(sizes.shape)
    return rows.int().reshape(offsets.shape[0], *ngram_token_ids.shape[:-1], offsets.shape[1])


def check_engram_rows(
    input_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    vocab_size: int,
    pad_id: int,
    token_map: Tensor | None,
    mask: Tensor | None,
    document_ids: Tensor | None,
    history: Tensor | None,
    last_document: Tensor | None,
) -> None:
    check.sequences("input_ids", input_ids)
    batch, device = input_ids.shape[:-1], input_ids.device
    check.tensor("multipliers", multipliers, ("layers", "max_ngram"), dtypes=(torch.int64,))
    max_ngram = multipliers.shape[1]
    _check_constants(max_ngram, device, multipliers, vocab_sizes, offsets)
    check.integer("vocab_size", vocab_size)
    check.integer("pad_id", pad_id, low=0, high=vocab_size - 1)
    if token_map is not None:
        check.tensor("token_map", token_map, (vocab_size,), dtypes=(torch.int64,), device=device)
    if mask is not None:
        check.tensor("mask", mask, input_ids.shape, dtypes=(torch.bool,), device=device)
    if document_ids is not None:
        check.tensor("document_ids", document_ids, input_ids.shape, dtypes=check.INDICES, device=device)
    if history is not None:
        check.tensor("history", history, (*batch, max_ngram - 1, 1), dtypes=(torch.int64,), device=device)
    if last_document is not None:
        check.tensor("last_document", last_document, batch, dtypes=(torch.int64,), device=device)


def live_ids(input_ids: Tensor, mask: Tensor | None, vocab_size: int) -> Tensor:
    """The checked int64 ids, with DEAD for a masked token whatever it holds."""
    if mask is None:
        return checked_ids("input_ids", input_ids, vocab_size)
    return checked_ids("input_ids", input_ids.where(mask, 0), vocab_size).where(mask, DEAD)


def engram_rows(
    input_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    vocab_size: int,
    pad_id: int,
    token_map: Tensor | None = None,
    mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    history: Tensor | None = None,
    last_document: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`engram_hash` of the n-grams that end at each of input_ids [..., S], and the next `history` if one is given.

    From the first token back that is masked, of another document or before the start, an n-gram holds `pad_id`.
    `history` [..., N - 1, 1] holds the ids before the first, which belong to `last_document` [...].
    """
    context = (token_map, mask, document_ids, history, last_document)
    check_engram_rows(input_ids, multipliers, vocab_sizes, offsets, vocab_size, pad_id, *context)
    ids, distances = live_ids(input_ids, mask, vocab_size).unsqueeze(-1), list(range(multipliers.shape[1]))
    earlier, next_history = look_back(ids, distances, DEAD, document_ids, history, last_document)
    window = torch.cat(earlier, -1)
    window = window.where((window == DEAD).cumsum(-1) == 0, pad_id)
    rows = engram_hash(window if token_map is None else token_map[window], multipliers, vocab_sizes, offsets)
    return rows, None if history is None else next_history
