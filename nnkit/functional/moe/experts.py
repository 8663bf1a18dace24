"""The routed experts of an MoE layer. No token is dropped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype, no_autocast, product_dtype
from nnkit._torch import announce_flops
from nnkit.functional.activation.silu_and_mul import check_limit, silu_and_mul
from nnkit.functional.moe.grouped import grouped_linear


def check_product_dtypes(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor) -> torch.dtype:
    """Returns the dtype in which all three are multiplied."""
    dtype = product_dtype(gate_up_proj)
    for name, tensor in (("x", x), ("down_proj", down_proj)):
        if tensor.dtype != gate_up_proj.dtype and product_dtype(tensor) != dtype:
            raise TypeError(f"{name}: expected gate_up_proj's dtype {gate_up_proj.dtype}, got {tensor.dtype}")
    return dtype


def check_moe_experts(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, weights: Tensor, limit: float | None
) -> None:
    check.tensor("x", x, (..., "width"))
    check.tensor("gate_up_proj", gate_up_proj, ("experts", "2·expert_size", x.shape[-1]), device=x.device)
    num_experts, doubled_size, width = gate_up_proj.shape
    if doubled_size % 2:
        raise ValueError(f"gate_up_proj: expected as many gate rows as up rows, got shape {list(gate_up_proj.shape)}")
    check.tensor("down_proj", down_proj, (num_experts, width, doubled_size // 2), device=x.device)
    check_product_dtypes(x, gate_up_proj, down_proj)
    check.tensor("indices", indices, (*x.shape[:-1], "top_k"), dtypes=check.INDICES, device=x.device)
    check.tensor("weights", weights, indices.shape, device=x.device)
    check_limit(limit)


def _gather(rows: Tensor, picks: Tensor) -> Tensor:
    """The rows `picks` [R], or for `picks` [T, k] the sum of each k."""
    picked = rows.index_select(0, picks.flatten())
    return picked if picks.ndim == 1 else picked.unflatten(0, picks.shape).sum(1)


class _Gather(torch.autograd.Function):
    """Copies tokens to rows by `owners`, or sums each token's rows by `token_places`.

    The two are each other's transposes, so backward gathers too, by the other list, and needs no atomics.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, picks: Tensor, transposed: Tensor) -> Tensor:
        ctx.save_for_backward(transposed)
        return _gather(rows, picks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _gather(grad, *ctx.saved_tensors), None, None


def _weighted_swiglu(pre: Tensor, weights: Tensor, limit: float | None, dtype: torch.dtype) -> Tensor:
    return (silu_and_mul(pre, limit, compute_dtype(pre)) * weights).to(dtype)


def moe_experts(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, weights: Tensor, limit: float | None = None
) -> Tensor:
    """Σₖ down_proj[eₖ]·(weightsₖ·silu_and_mul(gate_up_proj[eₖ]·x, limit)) [..., d], where e is `indices`.

    x is [..., d], gate_up_proj [E, 2n, d] with the gate's rows first, and down_proj [E, d, n].
    `indices` and `weights` are [..., k]. An index below 0 or from E up is skipped.

    The products follow autocast as `nn.Linear` does, and the result has their dtype. In this definition,
    the host does not wait for the GPU if they are bfloat16, d and n are multiples of 8, E is under 1024,
    and the GPU has compute capability 9 or 10. Otherwise each product, in backward too, first reads the
    experts' loads.
    """
    check_moe_experts(x, gate_up_proj, down_proj, indices, weights, limit)
    return experts_around(_weighted_swiglu, x, gate_up_proj, down_proj, indices, weights, limit)


def experts_around(
    weighted_swiglu: Callable[[Tensor, Tensor, float | None, torch.dtype], Tensor],
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    limit: float | None,
    npu_product: bool = False,
) -> Tensor:
    """`moe_experts`, with the caller's function for what lies between the two products."""
    dtype, num_experts, top_k = product_dtype(x), gate_up_proj.shape[0], indices.shape[-1]

    routed = (indices >= 0) & (indices < num_experts)
    # Skipped slots sort last, past every expert's rows.
    experts, order = indices.where(routed, num_experts).flatten().int().sort(stable=True)
    every_expert = torch.arange(num_experts, device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=x.device))
    # Row r is token `owners[r]`, and token t's rows are `token_places[t]`.
    owners, token_places = order // top_k, places.view(-1, top_k)

    announce_flops()
    with no_autocast(x.device):
        rows = _Gather.apply(x.reshape(-1, x.shape[-1]).to(dtype), owners, token_places)
        row_weights = _Gather.apply(weights.where(routed, 0.0).reshape(-1, 1), order, places.unsqueeze(-1))
        pre = grouped_linear(rows, gate_up_proj.to(dtype), ends, npu_product)
        # Weighting ahead of the second product spares backward from keeping its wider output.
        if dtype == torch.float16:
            # No value may overflow unless it does in a plain loop. So a weight's size beyond 1 goes with the output,
            # and the hidden values are rounded, but not their gradient, which is yet to be weighted.
            gains = row_weights.detach().float().abs().clamp(min=1)
            hidden = weighted_swiglu(pre, row_weights.float() / gains, limit, torch.float32)
            rounded = hidden + (hidden.half() - hidden).detach()
            rows = grouped_linear(rounded, down_proj.to(dtype).float(), ends, npu_product).half() * gains
        else:
            hidden = weighted_swiglu(pre, row_weights, limit, dtype)
            rows = grouped_linear(hidden, down_proj.to(dtype), ends, npu_product)
        return _Gather.apply(rows, token_places, owners).view(x.shape).to(dtype)
