"""The mHC ops that derive coefficients from the streams."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import mhc as eager
from nnkit.ops._kernel import first_order, selector
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc import _kernels as kernels

_PROJECTION = (kernels.coefficients_forward, kernels.coefficients_backward, kernels.project_backward)
_select_sinkhorn = selector("mhc_sinkhorn", kernels.sinkhorn_forward)
_select_coefficients = selector("mhc_coefficients", *_PROJECTION)
_select_head = selector("mhc_head", *_PROJECTION, kernels.mix_forward)


class Sinkhorn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, logits: Tensor, iters: int, eps: float) -> Tensor:
        ctx.backend, ctx.iters, ctx.eps = backend, iters, eps
        ctx.save_for_backward(logits)
        return kernels.sinkhorn_forward(backend, logits, iters, eps)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, kernels.sinkhorn_backward(ctx.backend, ctx.saved_tensors[0], grad, ctx.iters, ctx.eps), None, None


def mhc_sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """`nnkit.functional.mhc_sinkhorn`, with every round in registers."""
    eager.check_mhc_sinkhorn(logits, iters, eps)
    backend = _select_sinkhorn(logits, limit=stream_limit(logits.shape[-1], sinkhorn_iters=iters))
    if backend == "eager":
        return eager.mhc_sinkhorn(logits, iters, eps)
    return Sinkhorn.apply(backend, logits, iters, float(eps))


class _Coefficients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        fn: Tensor,
        scale: Tensor,
        base: Tensor,
        iters: int,
        eps: float,
        norm_eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        stats, pre, post, comb = kernels.coefficients_forward(backend, x, fn, scale, base, iters, eps, norm_eps)
        ctx.backend, ctx.iters, ctx.eps = backend, iters, eps
        ctx.save_for_backward(x, fn, scale, base, stats)
        return pre, post, comb

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_pre: Tensor, grad_post: Tensor, grad_comb: Tensor) -> tuple[Tensor | None, ...]:
        x, fn, scale, base, stats = ctx.saved_tensors
        grad_projection, x_factor, grad_scale, grad_base = kernels.coefficients_backward(
            ctx.backend, stats, scale, base, grad_pre, grad_post, grad_comb, x.shape[-1], ctx.iters, ctx.eps
        )
        grad_x, grad_fn = kernels.project_backward(
            ctx.backend, x, grad_projection, fn, x_factor, None, None, None, None
        )
        return None, grad_x, grad_fn, grad_scale, grad_base, None, None, None


def mhc_coefficients(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """`nnkit.functional.mhc_coefficients`, with one read of x in each direction."""
    eager.check_mhc_coefficients(x, fn, scale, base, sinkhorn_iters, eps, norm_eps)
    backend = _select_coefficients(x, fn, scale, base, limit=stream_limit(x.shape[-2], x.shape[-1], sinkhorn_iters))
    if backend == "eager":
        return eager.mhc_coefficients(x, fn, scale, base, sinkhorn_iters, eps, norm_eps)
    parameters = (fn.float(), scale.float(), base.float())
    return _Coefficients.apply(backend, x, *parameters, sinkhorn_iters, float(eps), float(norm_eps))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float
    ) -> Tensor:
        stats, pre = kernels.head_forward(backend, x, fn, scale, base, eps, norm_eps)
        ctx.backend = backend
        ctx.save_for_backward(x, fn, scale, base, stats, pre)
        return kernels.mix_forward(backend, x, pre)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, fn, scale, base, stats, pre = ctx.saved_tensors
        grad_pre = kernels.mix_coefficient_grad(ctx.backend, grad, x)
        grad_projection, x_factor, grad_scale, grad_base = kernels.coefficients_backward(
            ctx.backend, stats, scale, base, grad_pre, None, None, x.shape[-1], 0, 0.0
        )
        grad_x, grad_fn = kernels.project_backward(ctx.backend, x, grad_projection, fn, x_factor, pre, grad, None, None)
        return None, grad_x, grad_fn, grad_scale, grad_base, None, None


def mhc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6, norm_eps: float = 1e-6) -> Tensor:
    """`nnkit.functional.mhc_head`, with the gradient of x written once."""
    eager.check_mhc_head(x, fn, scale, base, eps, norm_eps)
    backend = _select_head(x, fn, scale, base, limit=stream_limit(*x.shape[-2:]))
    if backend == "eager":
        return eager.mhc_head(x, fn, scale, base, eps, norm_eps)
    return _Head.apply(backend, x.contiguous(), fn.float(), scale.float(), base.float(), float(eps), float(norm_eps))
