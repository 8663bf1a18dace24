"""silu_and_mul and scaled_silu_and_mul, one launch in each direction."""

import torch
from torch import Tensor

from nnkit._autograd import differentiable
from nnkit._torch import in_torch_func, is_batched_grad
from nnkit.functional.activation import silu_and_mul as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like
from nnkit.ops._limits import needs_torch_ops, row_limit


@kernel()
def silu_and_mul_forward(
    x: Tensor, limit: float | None, scale_tensor: Tensor | None, scale: float | None, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=dtype)


@kernel()
def silu_and_mul_backward(x: Tensor, grad: Tensor, limit: float | None) -> Tensor:
    return like(x)


def _backward(backend: str, x: Tensor, grad: Tensor, limit: float | None) -> Tensor:
    """A backward pass that is batched, or recorded for a second derivative, runs the definition's."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() or in_torch_func() or is_batched_grad(grad)):
        return silu_and_mul_backward(backend, x, grad, limit)
    with torch.enable_grad():
        # Through an alias, so that the hooks on x do not run twice.
        x = x.view_as(x)
        out = eager.silu_and_mul(x, limit, grad.dtype)
    return torch.autograd.grad(out, x, grad, create_graph=torch.is_grad_enabled())[0]


_silu_and_mul = differentiable(silu_and_mul_forward, _backward, wrt=["x"], higher_order=True)


@op(
    eager.silu_and_mul,
    eager.check_silu_and_mul,
    limit=lambda x, _, dtype: row_limit(x.shape[-1], dtype) or needs_torch_ops(x),
)
def silu_and_mul(backend: str, x: Tensor, limit: float | None, out_dtype: torch.dtype | None) -> Tensor:
    return _silu_and_mul(backend, x, limit or None, None, None, out_dtype or x.dtype)


@op(eager.scaled_silu_and_mul, eager.check_scaled_silu_and_mul, limit=lambda x, _, dtype: row_limit(x.shape[-1], dtype))
def scaled_silu_and_mul(backend: str, x: Tensor, scale: Tensor | float, out_dtype: torch.dtype) -> Tensor:
    if isinstance(scale, Tensor):
        return silu_and_mul_forward(backend, x, None, scale, None, out_dtype)
    return silu_and_mul_forward(backend, x, None, None, float(scale), out_dtype)
