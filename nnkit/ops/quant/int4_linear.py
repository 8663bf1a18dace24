"""int4_linear, in two launches. A backward pass that reaches it raises."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import needs_grad
from nnkit._torch import in_forward_mode
from nnkit.functional.quant import int4_linear as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel


@kernel()
def int4_linear_forward(
    x: Tensor, packed_weight: Tensor, scales: Tensor, bias: Tensor | None, group_size: int, top: int, least_amax: float
) -> Tensor:
    return x.new_empty((*x.shape[:-1], packed_weight.shape[0]))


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
    return int4_linear_forward(backend, x, weight, scales, bias, group_size, 2 ** (bits - 1) - 1, eager.LEAST_AMAX)


@op(eager.int4_linear, eager.check_int4_linear, runs_eager=True)
def int4_linear(backend: str, *arguments: Any) -> Tensor:
    x, _, scales, bias = arguments[:4]
    return (_NoGradient.apply if needs_grad(x, scales, bias) or in_forward_mode() else _linear)(backend, *arguments)
