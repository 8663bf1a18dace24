"""Activations."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import activation as eager
from nnkit.ops._kernel import first_order, kernel, like, needs_grad, selector

# Column numbers are 32-bit.
MAX_ROW = 2**30


def row_limit(width: int, out_dtype: torch.dtype | None = None) -> str | None:
    """Why the kernels over rows decline this call, or None."""
    if width > MAX_ROW:
        return f"the kernels take rows of up to {MAX_ROW} values, got {width}"
    if out_dtype == torch.float64:
        return "the kernels do not write float64"
    return None


@kernel("activation.silu_and_mul")
def _silu_and_mul(
    x: Tensor, limit: float | None, scale_tensor: Tensor | None, scale: float | None, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=dtype)


@kernel("activation.silu_and_mul")
def _silu_and_mul_backward(x: Tensor, grad: Tensor, limit: float | None) -> Tensor:
    return like(x)


@kernel("activation.gelu_fast")
def _gelu_fast(x: Tensor) -> Tensor:
    return like(x)


@kernel("activation.gelu_fast")
def _gelu_fast_backward(x: Tensor, grad: Tensor) -> Tensor:
    return like(x)


_select_swiglu = selector("silu_and_mul", _silu_and_mul, _silu_and_mul_backward)
_select_scaled = selector("scaled_silu_and_mul", _silu_and_mul)
_select_gelu = selector("gelu_fast", _gelu_fast, _gelu_fast_backward)


def _needs_torch_ops(x: Tensor) -> str | None:
    """Uses that work with the definition, and would fail on a custom op."""
    if hasattr(type(x), "__tensor_flatten__"):
        return "the kernels take no wrapped tensor, such as a DTensor"
    # In torch 2.11, torch.compile takes `is_exporting()` to be true too.
    if torch.compiler._is_exporting_flag:
        return "the kernels are left out of torch.export"
    return None


def _is_transformed(grad: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    return not torch.compiler.is_compiling() and (
        torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )


class _SiluAndMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, limit: float | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x)
        ctx.backend, ctx.limit = backend, limit
        return _silu_and_mul(backend, x, limit, None, None, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        (x,) = ctx.saved_tensors
        if not _is_transformed(grad):
            return None, _silu_and_mul_backward(ctx.backend, x, grad, ctx.limit), None, None
        with torch.enable_grad():
            # Through an alias, so that the hooks on x do not run twice.
            x = x.view_as(x)
            out = eager.silu_and_mul(x, ctx.limit, grad.dtype)
        return None, torch.autograd.grad(out, x, grad, create_graph=torch.is_grad_enabled())[0], None, None


class _GeluFast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.backend = backend
        return _gelu_fast(backend, x)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _gelu_fast_backward(ctx.backend, ctx.saved_tensors[0], grad)


def silu_and_mul(x: Tensor, limit: float | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    """`nnkit.functional.silu_and_mul`, one launch in each direction.

    A backward pass that is batched, or recorded for a second derivative, runs the definition's.
    """
    eager.check_silu_and_mul(x, limit, out_dtype)
    backend = _select_swiglu(x, limit=row_limit(x.shape[-1], out_dtype) or _needs_torch_ops(x))
    if backend == "eager":
        return eager.silu_and_mul(x, limit, out_dtype)
    limit, dtype = float(limit) if limit else None, out_dtype or x.dtype
    if needs_grad(x):
        return _SiluAndMul.apply(backend, x, limit, dtype)
    return _silu_and_mul(backend, x, limit, None, None, dtype)


def scaled_silu_and_mul(x: Tensor, scale: Tensor | float, out_dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """`nnkit.functional.scaled_silu_and_mul`, in one launch."""
    eager.check_scaled_silu_and_mul(x, scale, out_dtype)
    scales = (scale,) if isinstance(scale, Tensor) else ()
    backend = _select_scaled(x, *scales, limit=row_limit(x.shape[-1], out_dtype))
    if backend == "eager":
        return eager.scaled_silu_and_mul(x, scale, out_dtype)
    if isinstance(scale, Tensor):
        return _silu_and_mul(backend, x.detach(), None, scale.detach(), None, out_dtype)
    return _silu_and_mul(backend, x.detach(), None, None, float(scale), out_dtype)


def gelu_fast(x: Tensor) -> Tensor:
    """`nnkit.functional.gelu_fast`, one launch in each direction."""
    eager.check_gelu_fast(x)
    backend = _select_gelu(x, limit=_needs_torch_ops(x))
    if backend == "eager":
        return eager.gelu_fast(x)
    return _GeluFast.apply(backend, x) if needs_grad(x) else _gelu_fast(backend, x)
