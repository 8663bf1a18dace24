"""A router's float32 logits from narrower operands, without keeping a float32 copy of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit._precision import compute_dtype, no_autocast
from nnkit._torch import constant_to_compile, is_exporting, is_transformed


@constant_to_compile
def _has_wide_product(device_type: str, index: int | None) -> bool:
    """Whether `torch.mm` has a float32 output for 16-bit operands."""
    return device_type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(index)[0] >= 8


def _takes_tensor_cores(x: Tensor, weight: Tensor) -> bool:
    if x.dtype != weight.dtype or not _has_wide_product(x.device.type, x.device.index):
        return False
    # Inductor may turn a product with a vector into a sum that it rounds to the operands' dtype.
    smallest = 2 if torch.compiler.is_compiling() else 1
    return all(type(each) in (Tensor, nn.Parameter) and all(n >= smallest for n in each.shape) for each in (x, weight))


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)


def _halves(grad: Tensor) -> Tensor:
    """float32 [T, E] as bfloat16 [T, 2E], whose halves add up to it within 2⁻¹⁶."""
    # A mask, because the compiler would drop a rounding that is widened again.
    high = (grad.contiguous().view(torch.int32) & -(2**16)).view(torch.float32)
    return torch.cat([high, grad - high], 1).bfloat16()


class _Logits(torch.autograd.Function):
    """`torch.mm` has no derivative for `out_dtype`, and autograd would save `x.float()`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.x_dtype, ctx.tensor_cores = x.dtype, _takes_tensor_cores(rows, weight)
        with no_autocast(x.device):
            logits = _wide_product(rows, weight.T) if ctx.tensor_cores else rows.float() @ weight.float().T
        # Detached, so that it does not count as a view, which could not be changed in place.
        return logits.view(*x.shape[:-1], weight.shape[0]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        (experts, width), tokens = weight.shape, grad.shape[:-1]
        # In float16 a small gradient would underflow. The halves have no second derivative.
        split = ctx.tensor_cores and weight.dtype == torch.bfloat16 and not torch.is_grad_enabled()
        grad = _halves(grad.reshape(-1, experts)) if split else grad.reshape(-1, experts)
        grad_x = grad_weight = None
        with no_autocast(grad.device):
            if ctx.needs_input_grad[0]:
                grad_x = grad @ (torch.cat([weight, weight]) if split else weight.float())
                grad_x = grad_x.to(ctx.x_dtype).view(*tokens, width)
            if ctx.needs_input_grad[1]:
                rows = x.reshape(-1, width)
                wide = _wide_product(grad.T, rows).view(2, experts, width).sum(0) if split else grad.T @ rows.float()
                grad_weight = wide.to(weight.dtype)
        return grad_x, grad_weight


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., d] times weight [E, d] transposed, in float32 or float64, whatever autocast says."""
    dtype = compute_dtype(x, weight)
    if x.dtype == dtype or dtype == torch.float64 or is_transformed() or is_exporting():
        with no_autocast(x.device):
            return F.linear(x.to(dtype), weight.to(dtype))
    return _Logits.apply(x, weight)
