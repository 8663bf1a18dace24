"""Keeping the experts' loads even: the step of the selection bias, and the sequence-wise loss."""

import torch
from torch import Tensor

from nnkit.functional.moe.expert_load import add_counts
from nnkit.functional.moe.moe_topk_gate import expert_scores
from nnkit.functional.moe.normalize_weight import normalize_weight
from nnkit.functional.moe.topk_gate import topk_gate


def bias_direction(counts: Tensor) -> Tensor:
    """sign(mean load - load) for counts [..., E], in integers so that no count is too large to be exact."""
    return (counts.sum(-1, keepdim=True) - counts.shape[-1] * counts).sign()


def sequence_balance_loss(logits: Tensor, indices: Tensor, scoring: str, unbiased: bool) -> Tensor:
    """Σₑ fₑ·Pₑ for logits [..., S, E] and indices [..., S, k], averaged over the sequences that have a live token."""
    live = (indices >= 0).any(-1, keepdim=True)
    # Whatever padding holds, its gradient is 0.
    scores = expert_scores(logits.where(live, 0.0), scoring)
    if unbiased:
        indices = topk_gate(scores, indices.shape[-1]).where(live, -1)
    counts = indices.new_zeros((*logits.shape[:-2], logits.shape[-1]), dtype=torch.int64)
    add_counts(counts, indices.long())
    loads = (counts * logits.shape[-1]).to(scores.dtype) / counts.sum(-1, keepdim=True).clamp(min=1)
    tokens = live.sum(-2)
    shares = normalize_weight(scores).where(live, 0.0).sum(-2) / tokens.clamp(min=1)
    return (loads * shares).sum() / (tokens > 0).sum().clamp(min=1)
