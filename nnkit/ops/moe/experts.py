"""moe_experts. On TileLang it is the definition's grouped products, around a kernel for the SwiGLU.

Triton's kernels never wait for the GPU. Besides the inputs, their backward keeps only the gate and up values. Under
autocast it casts the matrices again, since their copies would outweigh all else that is kept.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.backend import select
from nnkit.functional.moe import experts as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like

# Row numbers, and offsets within one expert's matrix, are 32-bit.
MAX_SLOTS = 2**29
MAX_MATRIX = 2**30


def _forward_flops(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, *_: object) -> int:
    """Each slot meets three matrices: the gate's, up and down."""
    return 3 * 2 * indices.numel() * down_proj.shape[1] * down_proj.shape[2]


def _backward_flops(grad: Tensor, *arguments: Any) -> int:
    x, gate_up, down, weights = arguments[-1]
    return _forward_flops(*arguments) // 3 * (2 * x + down + (x or gate_up or weights))


def _like_if(wanted: bool, tensor: Tensor) -> Tensor:
    return like(tensor) if wanted else tensor.new_empty(0)


@kernel(flops=_forward_flops)
def experts_forward(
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


@kernel(flops=_backward_flops)
def experts_backward(
    grad: Tensor,
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    pre: Tensor,
    limit: float | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, down_proj, the weights and pre; each row's token; and each expert's span of rows.

    Gradients that none of the `wanted` needs are empty.
    """
    wants_x, wants_gate_up, wants_down, wants_weights = wanted
    return (
        _like_if(wants_x, x),
        _like_if(wants_down, down_proj),
        _like_if(wants_weights, weights),
        _like_if(wants_x or wants_gate_up or wants_weights, pre),
        x.new_empty(indices.numel(), dtype=torch.int32),
        x.new_empty(down_proj.shape[0], 3, dtype=torch.int32),
    )


@kernel(strided=("gate_up_proj",), flops=lambda x, gate_up_proj, grad_pre, *_: 2 * grad_pre.numel() * x.shape[-1])
def gate_up_backward(x: Tensor, gate_up_proj: Tensor, grad_pre: Tensor, owners: Tensor, spans: Tensor) -> Tensor:
    """The largest gradient. As an op of its own, it is allocated once the others' scratch is free."""
    return like(gate_up_proj)


def _backward(
    backend: str,
    grad: Tensor,
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    pre: Tensor,
    limit: float | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    inputs = (x, gate_up_proj, down_proj, indices, weights)
    grad_x, grad_down, grad_weights, *by_row = experts_backward(backend, grad, *inputs, pre, limit, wanted)
    return grad_x, gate_up_backward(backend, x, gate_up_proj, *by_row) if wanted[1] else None, grad_down, grad_weights


_experts = differentiable(experts_forward, _backward, wrt=["x", "gate_up_proj", "down_proj", "weights"], keeps=["pre"])


@kernel()
def weighted_swiglu_forward(pre: Tensor, weights: Tensor, limit: float | None, dtype: torch.dtype) -> Tensor:
    return pre.new_empty((pre.shape[0], pre.shape[1] // 2), dtype=dtype)


@kernel()
def weighted_swiglu_backward(grad: Tensor, pre: Tensor, weights: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    return like(pre), like(weights)


_weighted_swiglu = differentiable(weighted_swiglu_forward, weighted_swiglu_backward, wrt=["pre", "weights"])


def _limit(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, *_: object) -> str | None:
    if indices.numel() > MAX_SLOTS:
        return f"the kernels take up to {MAX_SLOTS} indices, got {indices.numel()}"
    elements = gate_up_proj.shape[1] * gate_up_proj.shape[2]
    if elements > MAX_MATRIX:
        return f"the kernels take up to {MAX_MATRIX} elements in one expert's gate_up_proj, got {elements}"
    return None


@op(eager.moe_experts, eager.check_moe_experts, limit=_limit)
def moe_experts(
    backend: str, x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, weights: Tensor, limit: float
) -> Tensor:
    # What this check accepts depends on autocast, which is no part of a signature.
    dtype = eager.check_product_dtypes(x, gate_up_proj, down_proj)
    rows, rest = x if x.dtype == dtype else x.to(dtype), (indices, weights, limit or None)
    if backend == "triton":
        return _experts(backend, rows, gate_up_proj, down_proj, *rest)
    if x.is_cpu and rows is not x:
        # Autocast has made 16-bit floats, which these kernels decline there.
        select("moe_experts", [rows])
    # A library's products sum in an order that follows the strides.
    gate_up_proj, down_proj = gate_up_proj.contiguous(), down_proj.contiguous()
    swiglu = functools.partial(_weighted_swiglu, backend)
    return eager.experts_around(swiglu, rows, gate_up_proj, down_proj, *rest, npu_product=True)
