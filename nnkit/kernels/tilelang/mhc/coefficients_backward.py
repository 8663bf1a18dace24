"""From the gradients of pre, post and comb to those of the projection, scale and base, a thread for each token.

With p = fn·flatten(x), the gradient of x is grad_projection·fn + x_factor·x. The second term comes through rstd.
"""

from typing import Any

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.mhc.coefficients import logits_of
from nnkit.kernels.tilelang.mhc.sinkhorn import backward_rounds, balance_backward
from nnkit.kernels.tilelang.operands import reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled, sigmoid


@T.macro
def _gate_backward(logits: Local, grad: Row, height: float) -> Local:
    grads = filled(int(logits.shape[0]))
    for at in T.unroll(int(logits.shape[0])):
        # Not σ·(1 − σ), whose second factor rounds to 0 for a large logit.
        grads[at] = height * grad[at] * sigmoid(logits[at]) * sigmoid(-logits[at])
    return grads


@T.macro
def _coefficients_backward(
    team: Team,
    stats: Row,
    scale: Row,
    base: Row,
    grad_pre: Row,
    grad_post: Row | None,
    grad_comb: Row | None,
    grad_projection: Row,
    x_factor: Row,
    for_scale: Row,
    for_base: Row,
    length: Expr,
    mixes: int,
    streams: int,
    **rounds: Any,
) -> None:
    rstd, along_mixes = stats[mixes], filled(1)
    for part in [0] if grad_comb is None else [0, 1, 2]:
        logits, along = logits_of(part, stats, scale, base, streams), filled(1)
        if part == 2:
            grads = balance_backward(logits, grad_comb, **rounds, streams=streams)
        else:
            grads = _gate_backward(logits, grad_post if part else grad_pre, part + 1.0)
        for at in T.unroll(int(logits.shape[0])):
            along[0] += grads[at] * stats[part * streams + at]
            for_base[part * streams + at] = grads[at]
            grad_projection[part * streams + at] = grads[at] * scale[part] * rstd
        for_scale[part] = along[0]
        along_mixes[0] += scale[part] * along[0]
    x_factor[0] = -along_mixes[0] * rstd * rstd / length


def coefficients_backward(stats: Tensor, scale: Tensor, base: Tensor, grad_pre: Tensor, *rest: Any) -> None:
    grad_post, grad_comb, width, iters, eps, grad_projection, x_factor, grad_scale, grad_base = rest
    tokens, streams = x_factor.numel(), grad_pre.shape[-1]
    for_scale, for_base = stats.new_empty(tokens, len(scale)), stats.new_empty(tokens, len(base))
    operands = reads(stats=stats, grad_pre=grad_pre, grad_post=grad_post, grad_comb=grad_comb)
    operands |= writes(grad_projection=grad_projection, x_factor=x_factor, for_scale=for_scale, for_base=for_base)
    operands |= {} if grad_comb is None else backward_rounds(stats, tokens, streams, iters, eps)
    sizes = {"length": float(streams * width), "mixes": len(base), "streams": streams}
    run(_coefficients_backward, tokens, Split(), **operands, **whole(scale=scale, base=base), **sizes)
    torch.sum(for_scale, 0, out=grad_scale)
    torch.sum(for_base, 0, out=grad_base)
