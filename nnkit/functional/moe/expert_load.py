"""How many tokens chose each expert."""

import math

import torch
from torch import Tensor

from nnkit import _checks as check


def add_counts(counts: Tensor, indices: Tensor) -> Tensor:
    """Add to int64 counts [..., E] how often each expert occurs in their int64 indices. Empty slots are skipped."""
    indices = indices.flatten(counts.ndim - 1)
    known = indices.clamp(0, counts.shape[-1] - 1)
    # Not bincount, which waits for the device. Integer atomics are exact in any order.
    return counts.scatter_add_(-1, known, (known == indices).long())


def check_expert_load(logits: Tensor, indices: Tensor) -> None:
    check.tensor("logits", logits, (..., "experts"))
    check.tensor("indices", indices, (*logits.shape[:-1], "top_k"), dtypes=(torch.int64,), device=logits.device)


def expert_load(logits: Tensor, indices: Tensor) -> Tensor:
    """int64 counts [E] of the indices [..., k]. A token whose logits [..., E] are not finite has made no choice."""
    check_expert_load(logits, indices)
    finite = torch.linalg.vector_norm(logits.detach(), math.inf, -1, keepdim=True) < math.inf
    return add_counts(indices.new_zeros(logits.shape[-1]), indices.where(finite, -1))
