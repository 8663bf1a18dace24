"""The experts' SwiGLU, with each row's routing weight. Their products are left to torch."""

import torch
from torch import Tensor

from nnkit.kernels.tilelang.activation.silu_and_mul import silu_and_mul_backward, silu_and_mul_forward


def weighted_swiglu_forward(pre: Tensor, weights: Tensor, limit: float | None, dtype: torch.dtype, out: Tensor) -> None:
    silu_and_mul_forward(pre, limit, None, None, dtype, out, weights)


def weighted_swiglu_backward(
    grad: Tensor, pre: Tensor, weights: Tensor, limit: float | None, grad_pre: Tensor, grad_weights: Tensor
) -> None:
    silu_and_mul_backward(pre, grad, limit, grad_pre, weights, grad_weights)
