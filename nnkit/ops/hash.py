"""Engram's hash. Its results are integers, so it has no Function."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import hash as eager
from nnkit.ops._kernel import kernel, like, selector

# The loop over an n-gram is unrolled, and the layers are the grid's second dimension.
_MAX_NGRAM, _MAX_LAYERS = 32, 65535


def _check_ngrams(ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> None:
    eager.require_valid_columns(vocab_sizes, offsets)


def _check_sequences(ids: Tensor, *arguments: Any) -> None:
    _, vocab_sizes, offsets, vocab_size, _, _, mask = arguments[:7]
    eager.live_ids(ids, mask, vocab_size)
    eager.require_valid_columns(vocab_sizes, offsets)


@kernel("engram.hash", asserts=_check_ngrams)
def _hash_ngrams(ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> Tensor:
    return ids.new_empty(offsets.shape[0], *ids.shape[:-1], offsets.shape[1], dtype=torch.int32)


@kernel("engram.hash", asserts=_check_sequences)
def _hash_sequences(
    ids: Tensor,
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
) -> tuple[Tensor, Tensor]:
    """The rows and the next history, which is empty if there is none."""
    rows = ids.new_empty(offsets.shape[0], *ids.shape, offsets.shape[1], dtype=torch.int32)
    return rows, ids.new_empty(0) if history is None else like(history)


_select_hash = selector("engram_hash", _hash_ngrams)
_select_rows = selector("engram_rows", _hash_sequences)


def _limit(multipliers: Tensor) -> str | None:
    layers, max_ngram = multipliers.shape
    if max_ngram > _MAX_NGRAM:
        return f"the kernels take n-grams of up to {_MAX_NGRAM} tokens, got {max_ngram}"
    return f"the kernels take up to {_MAX_LAYERS} layers, got {layers}" if layers > _MAX_LAYERS else None


def engram_hash(ngram_token_ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> Tensor:
    """`nnkit.functional.engram_hash`, all layers in one launch."""
    eager.check_engram_hash(ngram_token_ids, multipliers, vocab_sizes, offsets)
    backend = _select_hash(ngram_token_ids, limit=_limit(multipliers))
    if backend == "eager":
        return eager.engram_hash(ngram_token_ids, multipliers, vocab_sizes, offsets)
    return _hash_ngrams(backend, ngram_token_ids, multipliers, vocab_sizes, offsets)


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
    """The definition of that name, from token ids to every layer's rows in one launch."""
    arguments = (input_ids, multipliers, vocab_sizes, offsets, vocab_size, pad_id)
    context = (token_map, mask, document_ids, history, last_document)
    eager.check_engram_rows(*arguments, *context)
    backend = _select_rows(input_ids, limit=_limit(multipliers))
    if backend == "eager":
        return eager.engram_rows(*arguments, *context)
    rows, next_history = _hash_sequences(backend, *arguments, *context)
    return rows, None if history is None else next_history
