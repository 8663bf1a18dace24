"""engram_hash, and engram_rows from token ids: all layers in one launch."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional.engram import hash as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like

# The loop over an n-gram is unrolled, and the layers are the grid's second dimension.
_MAX_NGRAM, _MAX_LAYERS = 32, 65535


def _check_ngrams(ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> None:
    eager.require_valid_columns(vocab_sizes, offsets)


def _check_sequences(ids: Tensor, *arguments: Any) -> None:
    _, vocab_sizes, offsets, vocab_size, _, _, mask = arguments[:7]
    eager.live_ids(ids, mask, vocab_size)
    eager.require_valid_columns(vocab_sizes, offsets)


@kernel(asserts=_check_ngrams)
def hash_ngrams(ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor) -> Tensor:
    return ids.new_empty(offsets.shape[0], *ids.shape[:-1], offsets.shape[1], dtype=torch.int32)


@kernel(asserts=_check_sequences)
def hash_sequences(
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
    """The rows and the next history, which is an empty vector if there is none."""
    rows = ids.new_empty(offsets.shape[0], *ids.shape, offsets.shape[1], dtype=torch.int32)
    return rows, ids.new_empty(0) if history is None else like(history)


def _limit(ids: Tensor, multipliers: Tensor, *_: object) -> str | None:
    layers, max_ngram = multipliers.shape
    if max_ngram > _MAX_NGRAM:
        return f"the kernels take n-grams of up to {_MAX_NGRAM} tokens, got {max_ngram}"
    return f"the kernels take up to {_MAX_LAYERS} layers, got {layers}" if layers > _MAX_LAYERS else None


engram_hash = op(eager.engram_hash, eager.check_engram_hash, limit=_limit)(hash_ngrams)


@op(eager.engram_rows, eager.check_engram_rows, limit=_limit)
def engram_rows(backend: str, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    rows, next_history = hash_sequences(backend, *arguments)
    return rows, next_history if next_history.ndim > 1 else None
