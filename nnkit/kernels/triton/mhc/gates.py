"""The gate pre and a gate's slope, for the several kernels that work them out."""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import quick_sigmoid


@triton.jit
def pre_gate(
    projection: tl.tensor,
    squares: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    eps: float,
    norm_eps: float,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """pre, from a token's sums. Each rounding is spelt out, so that all kernels get the same bits."""
    return quick_sigmoid(tl.fma(scale, projection * tl.rsqrt(tl.fma(squares, 1.0 / LENGTH, norm_eps)), base)) + eps


@triton.jit
def sigmoid_slope(logit: tl.tensor) -> tl.tensor:
    # Not σ·(1 − σ), whose second factor rounds to 0 for a large logit.
    return quick_sigmoid(logit) * quick_sigmoid(-logit)
