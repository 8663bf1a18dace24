"""Scores of logits and their slopes, to a few units in the last place, from the hardware's approximate functions."""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED
from triton.language import target_info

_LOG2_E = tl.constexpr(1.4426950408889634)
# log(1 + x)/x on [0, 1], highest power first: a minimax fit with a relative error under 1e-7.
_LOG1P = tl.constexpr(
    (0.0053648106, -0.03006574, 0.079204455, -0.13753796, 0.19153652, -0.24857163, 0.33321324, -0.49999648, 1.0)
)


@triton.jit
def _reciprocal(value: tl.tensor) -> tl.tensor:
    """1/value for value ≥ 1. A division would first test its operands' range."""
    if not INTERPRETED and target_info.is_cuda():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [value], tl.float32, True, 1)
    else:
        result = 1.0 / value
    return result


@triton.jit
def _sqrt_softplus(logit: tl.tensor) -> tl.tensor:
    # The root of exp(-|logit|) stays outside the square root below 0, where softplus itself would underflow.
    root = tl.exp2(tl.abs(logit) * (-0.5 * _LOG2_E))
    small = root * root
    ratio = tl.full(logit.shape, _LOG1P[0], tl.float32)
    for power in tl.static_range(1, 9):
        ratio = ratio * small + _LOG1P[power]
    result = tl.sqrt(tl.where(logit < 0, ratio, logit + small * ratio))
    return tl.where(logit < 0, result * root, result)


@triton.jit
def softmax_terms(logits: tl.tuple, SCORING: tl.constexpr) -> tl.tuple:
    """The largest logit [ROWS, 1] of rows in chunks, and 1/Σ exp(logit - largest). Only softmax needs them."""
    peak, inverse = 0.0, 1.0
    if SCORING == "softmax":
        largest = logits[0]
        for chunk in tl.static_range(1, len(logits)):
            largest = tl.maximum(largest, logits[chunk])
        peak = tl.max(largest, 1, keep_dims=True)
        total = tl.exp2((logits[0] - peak) * _LOG2_E)
        for chunk in tl.static_range(1, len(logits)):
            total += tl.exp2((logits[chunk] - peak) * _LOG2_E)
        inverse = _reciprocal(tl.sum(total, 1, keep_dims=True))
    return peak, inverse


@triton.jit
def score_of(logit: tl.tensor, peak: tl.tensor, inverse: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        score = tl.exp2((logit - peak) * _LOG2_E) * inverse
    elif SCORING == "sigmoid":
        score = _reciprocal(1.0 + tl.exp2(logit * -_LOG2_E))
    else:
        score = _sqrt_softplus(logit)
    return score


@triton.jit
def slope_of(logit: tl.tensor, score: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """d score/d logit. For softmax, with the denominator held fixed."""
    small = tl.exp2(tl.abs(logit) * -_LOG2_E)
    large = _reciprocal(1.0 + small)
    if SCORING == "softmax":
        slope = score
    elif SCORING == "sigmoid":
        slope = small * large * large
    else:
        # σ/(2·score), which in the tail would be 0/0.
        slope = 0.5 * tl.where(logit < -40.0, score, tl.where(logit < 0, small * large, large) / score)
    return slope
