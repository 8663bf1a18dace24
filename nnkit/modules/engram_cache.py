"""Looking back along a sequence: within a document, and into the pieces that came before."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit.functional import _checks as check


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
    if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
        raise ValueError("cache: expected None in checkpointed code, which would advance it twice, got a cache")


def look_back(
    values: Tensor, distances: Sequence[int], blank: int, document_ids: Tensor | None, cache: EngramCache | None
) -> list[Tensor]:
    """For each distance, values [..., S, features] as they were that many positions earlier.

    `blank` stands for whatever lies before the sequence or the document. Afterwards `cache` ends with `values`.
    """
    reach, length = max(distances), values.shape[-2]
    past = values.new_full((*values.shape[:-2], reach, values.shape[-1]), blank) if cache is None else cache.history
    line = torch.cat([past.to(values.dtype), values], -2)
    shifted = [line.narrow(-2, reach - distance, length) for distance in distances]
    history = line.narrow(-2, length, reach)

    if document_ids is not None:
        before = document_ids.new_zeros(values.shape[:-2]) if cache is None else cache.document_ids
        ids = torch.cat([before.unsqueeze(-1), document_ids], -1)
        # Counting the borders keeps apart two documents that have the same id.
        document = F.pad((ids[..., 1:] != ids[..., :-1]).cumsum(-1), (reach, 0)).unsqueeze(-1)
        shifted = [
            earlier.where(document.narrow(-2, reach - distance, length) == document[..., reach:, :], blank)
            for earlier, distance in zip(shifted, distances, strict=True)
        ]
        if cache is not None:
            history = history.where(document.narrow(-2, length, reach) == document[..., -1:, :], blank)
            cache.document_ids.copy_(ids[..., -1])
    if cache is not None:
        cache.history.copy_(history.detach())
    return shifted
