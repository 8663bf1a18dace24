"""MoE routing: which experts a token visits, and with what weights."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit import _checks as check
from nnkit._checks import require
from nnkit._precision import compute_dtype, no_autocast
from nnkit.functional.moe.normalize_weight import normalize_weight
from nnkit.functional.moe.topk_gate import topk_gate

# Below this logit, softplus equals exp even in float64.
_SOFTPLUS_TAIL = -40.0


def check_routing_settings(
    num_experts: int,
    top_k: int,
    scoring: str,
    route_scale: float,
    normalize: bool,
    num_groups: int,
    top_groups: int | None,
) -> None:
    check.integer("top_k", top_k, high=num_experts)
    check.choice("scoring", scoring, ("sqrtsoftplus", "sigmoid", "softmax"))
    check.number("route_scale", route_scale, open_low=True)
    check.flag("normalize", normalize)
    check.integer("num_groups", num_groups)
    if num_groups > 1 and (num_experts % num_groups or num_experts < 2 * num_groups):
        raise ValueError(f"num_groups: expected equal groups of 2 or more of {num_experts} experts, got {num_groups}")
    if top_groups is not None:
        group_size = num_experts // num_groups
        check.integer("top_groups", top_groups, low=(top_k + group_size - 1) // group_size, high=num_groups)
    elif num_groups > 1:
        raise ValueError(f"top_groups: expected how many of the {num_groups} groups a token may use, got None")


def check_moe_topk_gate(
    logits: Tensor,
    top_k: int,
    scoring: str,
    bias: Tensor | None,
    route_scale: float,
    normalize: bool,
    num_groups: int,
    top_groups: int | None,
    mask: Tensor | None,
    indices: Tensor | None,
) -> None:
    check.tensor("logits", logits, (..., "experts"))
    check_routing_settings(logits.shape[-1], top_k, scoring, route_scale, normalize, num_groups, top_groups)
    if bias is not None:
        check.tensor("bias", bias, logits.shape[-1:], device=logits.device)
    if mask is not None:
        check.tensor("mask", mask, logits.shape[:-1], dtypes=(torch.bool,), device=logits.device)
    if indices is not None:
        check.tensor("indices", indices, (*logits.shape[:-1], top_k), dtypes=check.INDICES, device=logits.device)


def require_known_experts(indices: Tensor, num_experts: int) -> None:
    require(indices < num_experts, "indices: expected ids below the number of experts")


def expert_scores(logits: Tensor, scoring: str) -> Tensor:
    """Every expert's unbiased score [..., E], unrounded."""
    logits = logits.to(compute_dtype(logits))
    with no_autocast(logits.device):
        if scoring == "sigmoid":
            return logits.sigmoid()
        if scoring == "softmax":
            return logits.softmax(-1)
        # Softplus underflows to 0, where the root's slope is infinite. The clamps keep the unused branch finite.
        tail = (logits.clamp(max=_SOFTPLUS_TAIL) / 2).exp()
        return tail.where(logits < _SOFTPLUS_TAIL, F.softplus(logits.clamp(min=_SOFTPLUS_TAIL)).sqrt())


def _keep_best_groups(scores: Tensor, num_groups: int, top_groups: int) -> Tensor:
    groups = scores.unflatten(-1, (num_groups, scores.shape[-1] // num_groups))
    best = topk_gate(groups.topk(2).values.sum(-1), top_groups)
    kept = (best.unsqueeze(-1) == torch.arange(num_groups, device=scores.device)).any(-2)
    return groups.where(kept.unsqueeze(-1), -math.inf).flatten(-2)


def moe_topk_gate(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "sqrtsoftplus",
    bias: Tensor | None = None,
    route_scale: float = 1.0,
    normalize: bool = True,
    num_groups: int = 1,
    top_groups: int | None = None,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Route logits [..., E]: float32 weights and int64 indices, both [..., top_k].

        s       = √softplus(logits), σ(logits) or softmax(logits), as `scoring` says
        indices = topk_gate(s + bias)
        weights = route_scale·normalize_weight(s[indices]), or route_scale·s[indices] without `normalize`

    A lone weight over itself is constant, so with `top_k=1` the divisor is detached, and the router still learns.

    `bias` [E] only selects, and gets no gradient. With `num_groups` contiguous groups of experts, a
    token chooses within the `top_groups` groups whose two best s + bias have the largest sum.

    Given `indices` replace the choice; a negative one is an empty slot, of weight 0. Where the bool
    `mask` [...] is False, every index is -1 and every weight 0.
    """
    check_moe_topk_gate(logits, top_k, scoring, bias, route_scale, normalize, num_groups, top_groups, mask, indices)
    num_experts = logits.shape[-1]
    if mask is not None:
        # Whatever padding holds, its gradient is 0.
        logits = logits.where(mask.unsqueeze(-1), 0.0)
    scores = expert_scores(logits, scoring)

    if indices is None:
        ranked = scores.detach() if bias is None else scores.detach() + bias.detach()
        if top_groups is not None and top_groups < num_groups:
            ranked = _keep_best_groups(ranked, num_groups, top_groups)
        indices = topk_gate(ranked, top_k)
    else:
        indices = indices.to(torch.int64, copy=True)
        require_known_experts(indices, num_experts)
    if mask is not None:
        indices = indices.where(mask.unsqueeze(-1), -1)

    # Not a gather, whose backward adds with atomics.
    chosen = indices.unsqueeze(-1) == torch.arange(num_experts, device=logits.device)
    weights = scores.unsqueeze(-2).where(chosen, 0.0).sum(-1)
    if normalize:
        weights = normalize_weight(weights) if top_k > 1 else weights / (weights.detach() + 1e-20)
    return route_scale * weights, indices
