"""normalize_weight on weights [T, k], a thread for each token."""

from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import reads, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled


@T.macro
def divisor_of(weights: Any, count: int) -> Expr:
    total = filled(1)
    for slot in T.unroll(count):
        total[0] += weights[slot]
    return total[0] + 1e-20


@T.macro
def through_normalising(grads: Local, weights: Any, count: int) -> None:
    """Turns the gradient of the normalised weights into that of `weights`."""
    divisor, dot = divisor_of(weights, count), filled(1)
    for slot in T.unroll(count):
        dot[0] += grads[slot] * (weights[slot] / divisor)
    for slot in T.unroll(count):
        grads[slot] = (grads[slot] - dot[0]) / divisor


@T.macro
def _normalize_weight_forward(team: Team, weights: Row, out: Row, top_k: int) -> None:
    divisor = divisor_of(weights, top_k)
    for slot in T.unroll(top_k):
        out[slot] = weights[slot] / divisor


@T.macro
def _normalize_weight_backward(team: Team, weights: Row, grad: Row, out: Row, top_k: int) -> None:
    grads = filled(top_k)
    for slot in T.unroll(top_k):
        grads[slot] = grad[slot]
    through_normalising(grads, weights, top_k)
    for slot in T.unroll(top_k):
        out[slot] = grads[slot]


def normalize_weight_forward(weights: Tensor, out: Tensor) -> None:
    operands = reads(weights=weights) | writes(out=out)
    run(_normalize_weight_forward, weights.shape[:-1].numel(), Split(), **operands, top_k=weights.shape[-1])


def normalize_weight_backward(weights: Tensor, grad: Tensor, out: Tensor) -> None:
    operands = reads(weights=weights, grad=grad) | writes(out=out)
    run(_normalize_weight_backward, weights.shape[:-1].numel(), Split(), **operands, top_k=weights.shape[-1])
