"""The routed experts of an MoE layer."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import experts as eager
from nnkit.ops._kernel import first_order, kernel, like, needs_grad, selector

# Row numbers, and offsets within one expert's matrix, are 32-bit.
MAX_SLOTS = 2**29
MAX_MATRIX = 2**30


@kernel("moe.experts")
def _experts_forward(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    limit: float | None,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """The output and, if `save`, each slot's gate and up values [T·k, 2n], sorted by expert."""
    return like(x), x.new_empty(indices.numel() if save else 0, gate_up_proj.shape[1])


@kernel("moe.experts")
def _experts_backward(
    grad: Tensor,
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    pre: Tensor,
    limit: float | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, the two matrices and the weights. Those not `wanted` are empty."""
    inputs = (x, gate_up_proj, down_proj, weights)
    grads = [like(tensor) if wants else tensor.new_empty(0) for tensor, wants in zip(inputs, wanted, strict=True)]
    return grads[0], grads[1], grads[2], grads[3]


_select = selector("moe_experts", _experts_forward, _experts_backward)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        gate_up_proj: Tensor,
        down_proj: Tensor,
        indices: Tensor,
        weights: Tensor,
        limit: float | None,
    ) -> Tensor:
        out, pre = _experts_forward(backend, x, gate_up_proj, down_proj, indices, weights, limit, True)
        # Under autocast, backward casts the matrices again: their copies would outweigh all else that is kept.
        ctx.save_for_backward(x, gate_up_proj, down_proj, indices, weights, pre)
        ctx.backend, ctx.limit = backend, limit
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up_proj, down_proj, indices, weights, pre = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[position] for position in (1, 2, 3, 5)]
        found = _experts_backward(
            ctx.backend, grad, x, gate_up_proj, down_proj, indices, weights, pre, ctx.limit, wanted
        )
        grads = [each if wants else None for each, wants in zip(found, wanted, strict=True)]
        return None, grads[0], grads[1], grads[2], None, grads[3], None


def _size_limit(gate_up_proj: Tensor, indices: Tensor) -> str | None:
    if indices.numel() > MAX_SLOTS:
        return f"the kernels take up to {MAX_SLOTS} indices, got {indices.numel()}"
    elements = gate_up_proj.shape[1] * gate_up_proj.shape[2]
    if elements > MAX_MATRIX:
        return f"the kernels take up to {MAX_MATRIX} elements in one expert's gate_up_proj, got {elements}"
    return None


def moe_experts(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, weights: Tensor, limit: float | None = None
) -> Tensor:
    """`nnkit.functional.moe_experts`, with no wait for the GPU in any dtype or size.

    Besides the inputs, backward keeps only the gate and up values. Up to 64 tokens with up to 16 choices each
    take three launches, which read only the chosen experts' matrices.
    """
    eager.check_moe_experts(x, gate_up_proj, down_proj, indices, weights, limit)
    backend = _select(x, gate_up_proj, down_proj, weights, limit=_size_limit(gate_up_proj, indices))
    if backend == "eager":
        return eager.moe_experts(x, gate_up_proj, down_proj, indices, weights, limit)
    arguments = (
        x.to(eager.product_dtype(x)),
        gate_up_proj,
        down_proj,
        indices,
        weights,
        float(limit) if limit else None,
    )
    if needs_grad(x, gate_up_proj, down_proj, weights):
        return _Experts.apply(backend, *arguments)
    return _experts_forward(backend, *arguments, False)[0]
