"""What carries a sequence from one piece to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._torch import in_backward


class EngramCache(NamedTuple):
    """What one `NgramHash` or `Engram` remembers between the pieces of a batch of sequences.

    That module's `new_cache` makes it, and its forward updates it in place. Both tensors start with
    the batch's dimensions.
    """

    # [..., positions, features]: the last positions of the current document, oldest first.
    history: Tensor
    # [...]: the current document.
    document_ids: Tensor


def blank_cache(
    batch: Sequence[int], positions: int, features: int, blank: int, dtype: torch.dtype, device: torch.device
) -> EngramCache:
    for size in batch:
        check.integer("batch_shape", size, low=0)
    history = torch.full((*batch, positions, features), blank, dtype=dtype, device=device)
    return EngramCache(history, torch.zeros(tuple(batch), dtype=torch.int64, device=device))


def check_cache(
    cache: EngramCache, batch: Sequence[int], positions: int, features: int, dtype: torch.dtype, device: torch.device
) -> None:
    if not isinstance(cache, EngramCache):
        raise TypeError(f"cache: expected an EngramCache from this module's new_cache, got {type(cache).__name__}")
    check.tensor("cache.history", cache.history, (*batch, positions, features), dtypes=(dtype,), device=device)
    check.tensor("cache.document_ids", cache.document_ids, batch, dtypes=(torch.int64,), device=device)
    # Forward has advanced the cache by the time that checkpointing repeats it, during backward.
    if not torch.compiler.is_compiling() and in_backward():
        raise ValueError("cache: expected None in checkpointed code, which would advance it twice, got a cache")


def advance_cache(cache: EngramCache, history: Tensor, document_ids: Tensor | None) -> None:
    """Move `cache` past a piece whose next `history` has been worked out."""
    cache.history.copy_(history)
    if document_ids is not None and document_ids.shape[-1] > 0:
        cache.document_ids.copy_(document_ids[..., -1])
