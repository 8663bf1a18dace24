"""Products with 4-bit weights."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nnkit.functional import int4 as eager
from nnkit.ops._kernel import kernel, needs_grad, selector


@kernel("quant.int4")
def _int4_gemm(a_packed: Tensor, b_packed: Tensor) -> Tensor:
    return a_packed.new_empty((*a_packed.shape[:-1], b_packed.shape[0]), dtype=torch.int32)


@kernel("quant.int4")
def _int4_linear(
    x: Tensor, packed_weight: Tensor, scales: Tensor, bias: Tensor | None, group_size: int, top: int, least_amax: float
) -> Tensor:
    return x.new_empty((*x.shape[:-1], packed_weight.shape[0]))


_select_gemm = selector("int4_gemm", _int4_gemm)
_select_linear = selector("int4_linear", _int4_linear)


# As an op it raises when backward runs, and not when torch.compile traces it for a forward pass.
@torch.library.custom_op("nnkit::quant_refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, width: int) -> Tensor:
    raise RuntimeError(
        "Int4Linear is for inference and has no gradient: detach its input, or leave the layer as it was"
    )


@_refuse_gradient.register_fake
def _(grad: Tensor, width: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], width))


class _NoGradient(torch.autograd.Function):
    """Keeps the result in the graph. Cut off, a residual path would give earlier layers a part of their gradient."""

    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, *arguments: Any) -> Tensor:
        ctx.width = x.shape[-1]
        return _linear(backend, x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _refuse_gradient(grad, ctx.width), *(None,) * 5


def _linear(
    backend: str, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, group_size: int | None, bits: int
) -> Tensor:
    if backend == "eager":
        return eager.int4_linear(x, weight, scales, bias, group_size, bits)
    group_size = 0 if group_size is None or group_size >= x.shape[-1] else group_size
    return _int4_linear(backend, x, weight, scales, bias, group_size, 2 ** (bits - 1) - 1, eager.LEAST_AMAX)


def int4_gemm(a_packed: Tensor, b_packed: Tensor) -> Tensor:
    """`nnkit.functional.int4_gemm`, on 8-bit tensor cores."""
    eager.check_int4_gemm(a_packed, b_packed)
    backend = _select_gemm(a_packed)
    return eager.int4_gemm(a_packed, b_packed) if backend == "eager" else _int4_gemm(backend, a_packed, b_packed)


def int4_linear(
    x: Tensor,
    packed_weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    group_size: int | None = None,
    activation_bits: int = 8,
) -> Tensor:
    """`nnkit.functional.int4.int4_linear`, in two launches. A backward pass that reaches it raises."""
    arguments = (x, packed_weight, scales, bias, group_size, activation_bits)
    eager.check_int4_linear(*arguments)
    floats = (x, scales) if bias is None else (x, scales, bias)
    backend = _select_linear(*floats)
    if needs_grad(*floats) or forward_ad._current_level >= 0:
        return _NoGradient.apply(backend, *arguments)
    return _linear(backend, *arguments)
