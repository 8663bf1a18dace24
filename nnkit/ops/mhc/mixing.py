"""The mHC ops that move streams by given coefficients."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import mhc as eager
from nnkit.ops._kernel import first_order, selector
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc import _kernels as kernels

_select_expand = selector("mhc_expand", kernels.expand_forward)
_select_mix = selector("mhc_pre_apply_mix", kernels.mix_forward)
_select_post = selector("mhc_post", kernels.post_forward)


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, streams: int) -> Tensor:
        ctx.backend = backend
        return kernels.expand_forward(backend, x, streams)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, kernels.expand_backward(ctx.backend, grad), None


def mhc_expand(x: Tensor, streams: int = 4) -> Tensor:
    """`nnkit.functional.mhc_expand`, one pass in each direction."""
    eager.check_mhc_expand(x, streams)
    backend = _select_expand(x, limit=stream_limit(streams, x.shape[-1]))
    return eager.mhc_expand(x, streams) if backend == "eager" else _Expand.apply(backend, x, streams)


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, pre: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(x, pre)
        return kernels.mix_forward(backend, x, pre)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *kernels.mix_backward(ctx.backend, grad, *ctx.saved_tensors)


def mhc_pre_apply_mix(x: Tensor, pre: Tensor) -> Tensor:
    """`nnkit.functional.mhc_pre_apply_mix`, one pass in each direction."""
    eager.check_mhc_pre_apply_mix(x, pre)
    backend = _select_mix(x, pre, limit=stream_limit(*x.shape[-2:]))
    return eager.mhc_pre_apply_mix(x, pre) if backend == "eager" else Mix.apply(backend, x, pre)


class Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(y, x, post, comb)
        return kernels.post_forward(backend, y, x, post, comb)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *kernels.post_backward(ctx.backend, grad, *ctx.saved_tensors)


def mhc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """`nnkit.functional.mhc_post`, one pass in each direction."""
    eager.check_mhc_post(y, x, post, comb)
    backend = _select_post(y, x, post, comb, limit=stream_limit(*x.shape[-2:]))
    return eager.mhc_post(y, x, post, comb) if backend == "eager" else Post.apply(backend, y, x, post, comb)
