"""MoE routing."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import routing as eager
from nnkit.ops._kernel import first_order, floats, kernel, like, needs_grad, selector

# A token's experts are sorted in registers, and the rounds of the choice are unrolled.
MAX_EXPERTS = 1024
MAX_TOP_K = 16


def _limit(top_k: int, experts: int = 1) -> str | None:
    if experts > MAX_EXPERTS:
        return f"the kernels take up to {MAX_EXPERTS} experts, got {experts}"
    if top_k > MAX_TOP_K:
        return f"the kernels take up to {MAX_TOP_K} experts a token, got {top_k}"
    return None


@kernel("moe.topk_gate")
def _topk_gate(scores: Tensor, top_k: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], top_k), dtype=torch.int64)


@kernel("moe.normalize_weight")
def _normalize_forward(weights: Tensor) -> Tensor:
    return like(weights)


@kernel("moe.normalize_weight")
def _normalize_backward(weights: Tensor, grad: Tensor) -> Tensor:
    return like(weights)


@kernel("moe.route")
def _route_forward(
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replayed: Tensor | None,
    top_k: int,
    scoring: str,
    route_scale: float,
    normalize: bool,
    num_groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return floats(logits, *shape), logits.new_empty(shape, dtype=torch.int64)


@kernel("moe.route")
def _route_backward(
    grad: Tensor, logits: Tensor, indices: Tensor, scoring: str, route_scale: float, normalize: bool
) -> Tensor:
    return like(logits)


_select_topk = selector("topk_gate", _topk_gate)
_select_normalize = selector("normalize_weight", _normalize_forward, _normalize_backward)
_select_route = selector("moe_topk_gate", _route_forward, _route_backward)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, weights: Tensor) -> Tensor:
        ctx.save_for_backward(weights)
        ctx.backend = backend
        return _normalize_forward(backend, weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _normalize_backward(ctx.backend, ctx.saved_tensors[0], grad)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replayed: Tensor | None,
        top_k: int,
        scoring: str,
        route_scale: float,
        normalize: bool,
        num_groups: int,
        top_groups: int,
    ) -> tuple[Tensor, Tensor]:
        weights, indices = _route_forward(
            backend, logits, bias, mask, replayed, top_k, scoring, route_scale, normalize, num_groups, top_groups
        )
        # A masked token's indices are -1: backward needs no mask. The caller may renumber its own in place.
        ctx.save_for_backward(logits, indices.clone())
        ctx.backend, ctx.scoring, ctx.route_scale, ctx.normalize = backend, scoring, route_scale, normalize
        if not torch.compiler.is_compiling():
            # Zeros for the indices' gradient would cost a launch.
            ctx.set_materialize_grads(False)
        return weights, indices

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, indices = ctx.saved_tensors
        if grad is not None:
            grad = _route_backward(ctx.backend, grad, logits, indices, ctx.scoring, ctx.route_scale, ctx.normalize)
        return None, grad, *(None,) * 9


def topk_gate(scores: Tensor, top_k: int) -> Tensor:
    """`nnkit.functional.topk_gate`, in one launch."""
    eager.check_topk_gate(scores, top_k)
    backend = _select_topk(scores, limit=_limit(top_k, scores.shape[-1]))
    if backend == "eager":
        return eager.topk_gate(scores, top_k)
    return _topk_gate(backend, scores.detach(), top_k)


def normalize_weight(weights: Tensor) -> Tensor:
    """`nnkit.functional.normalize_weight`, one launch in each direction."""
    eager.check_normalize_weight(weights)
    backend = _select_normalize(weights, limit=_limit(weights.shape[-1]))
    if backend == "eager":
        return eager.normalize_weight(weights)
    return _Normalize.apply(backend, weights) if needs_grad(weights) else _normalize_forward(backend, weights)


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
    """`nnkit.functional.moe_topk_gate`, one launch in each direction."""
    eager.check_moe_topk_gate(
        logits, top_k, scoring, bias, route_scale, normalize, num_groups, top_groups, mask, indices
    )
    backend = _select_route(logits, *(() if bias is None else (bias,)), limit=_limit(top_k, logits.shape[-1]))
    if backend == "eager":
        return eager.moe_topk_gate(
            logits,
            top_k,
            scoring=scoring,
            bias=bias,
            route_scale=route_scale,
            normalize=normalize,
            num_groups=num_groups,
            top_groups=top_groups,
            mask=mask,
            indices=indices,
        )
    if indices is not None:
        eager.require_known_experts(indices, logits.shape[-1])
    if top_groups is None or top_groups == num_groups:
        num_groups = top_groups = 1
    bias = None if bias is None else bias.detach()
    arguments = (logits, bias, mask, indices, top_k, scoring, float(route_scale), normalize, num_groups, top_groups)
    return _Route.apply(backend, *arguments) if needs_grad(logits) else _route_forward(backend, *arguments)
