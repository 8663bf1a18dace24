"""One mHC block as two Functions, one on each side of the sublayer.

The streams feed the projection, the mix and the update, and autograd would write and sum three
gradients for them. Instead `_Leave` passes its incoming gradient back untouched, along a wire, and
`_Enter` writes the whole sum in one kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnkit.functional import mhc as eager
from nnkit.ops._kernel import selector
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc import _kernels as kernels

_select = selector(
    "mhc_block",
    kernels.coefficients_forward,
    kernels.coefficients_backward,
    kernels.project_backward,
    kernels.mix_forward,
    kernels.post_forward,
)


def wire(x: Tensor) -> Tensor:
    """A stand-in with the shape of x and no data. Its "gradient" carries a tensor back to the Function that made it."""
    return x.new_empty_strided(x.shape, (0,) * x.ndim)


class _Enter(torch.autograd.Function):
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
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        stats, pre, post, comb = kernels.coefficients_forward(backend, x, fn, scale, base, iters, eps, norm_eps)
        ctx.backend, ctx.iters, ctx.eps = backend, iters, eps
        ctx.save_for_backward(x, fn, scale, base, stats, pre, comb)
        return kernels.mix_forward(backend, x, pre), post, comb, wire(x)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_mixed: Tensor, grad_post: Tensor, grad_comb: Tensor, grad_out: Tensor
    ) -> tuple[Tensor | None, ...]:
        x, fn, scale, base, stats, pre, comb = ctx.saved_tensors
        grad_pre = kernels.mix_coefficient_grad(ctx.backend, grad_mixed, x)
        grad_projection, x_factor, grad_scale, grad_base = kernels.coefficients_backward(
            ctx.backend, stats, scale, base, grad_pre, grad_post, grad_comb, x.shape[-1], ctx.iters, ctx.eps
        )
        grad_x, grad_fn = kernels.project_backward(
            ctx.backend, x, grad_projection, fn, x_factor, pre, grad_mixed, comb, grad_out
        )
        return None, grad_x, grad_fn, grad_scale, grad_base, None, None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, y: Tensor, x: Tensor, post: Tensor, comb: Tensor, grad_wire: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(y, x, post)
        return kernels.post_forward(backend, y, x, post, comb)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        grad_y, grad_post, grad_comb = kernels.post_branch_grads(ctx.backend, grad, *ctx.saved_tensors)
        return None, grad_y, None, grad_post, grad_comb, grad


def mhc_block(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sublayer: Callable[[Tensor], Any],
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Any:
    """`nnkit.functional.mhc_block`, three passes over the streams in each direction."""
    eager.check_mhc_block(x, fn, scale, base, sublayer, sinkhorn_iters, eps, norm_eps)
    backend = _select(x, fn, scale, base, limit=stream_limit(x.shape[-2], x.shape[-1], sinkhorn_iters))
    if backend == "eager":
        return eager.mhc_block(x, fn, scale, base, sublayer, sinkhorn_iters, eps, norm_eps)
    x = x.contiguous()
    mixed, post, comb, grad_wire = _Enter.apply(
        backend, x, fn.float(), scale.float(), base.float(), sinkhorn_iters, float(eps), float(norm_eps)
    )
    return eager.around_sublayer(sublayer, mixed, lambda y: _Leave.apply(backend, y, x.detach(), post, comb, grad_wire))
