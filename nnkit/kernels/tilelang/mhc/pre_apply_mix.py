"""mhc_pre_apply_mix: Σᵢ preᵢ·xᵢ, for x [T, n, d] and pre [T, n]."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import over_streams, run
from nnkit.kernels.tilelang.operands import reads, writes
from nnkit.kernels.tilelang.team import Local, Row, Team, filled


@T.macro
def mixed(team: Team, xs: Local, pre: Row, streams: int) -> Local:
    values = team.empty()
    for cell in T.unroll(team.vector):
        values[0, cell] = 0.0
        for stream in T.unroll(streams):
            values[0, cell] += pre[stream] * xs[stream, cell]
    return values


@T.macro
def _pre_apply_mix_forward(team: Team, x: Row, pre: Row, out: Row, streams: int, width: int) -> None:
    for column in team.columns(width):
        out.store(column, mixed(team, x.load(column, streams, width), pre, streams))


@T.macro
def _pre_apply_mix_backward(
    team: Team, x: Row, grad: Row, pre: Row | None, grad_x: Row | None, grad_pre: Row, streams: int, width: int
) -> None:
    dots = filled(streams)
    for column in team.columns(width):
        xs, grads = x.load(column, streams, width), grad.load(column)
        for stream, cell in team.cells(streams):
            dots[stream] += xs[stream, cell] * grads[0, cell]
        if grad_x is not None and pre is not None:
            for_x = team.empty(streams)
            for stream, cell in team.cells(streams):
                for_x[stream, cell] = pre[stream] * grads[0, cell]
            grad_x.store(column, for_x, width)
    team.sum(dots)
    if team.lane == 0:
        for stream in T.unroll(streams):
            grad_pre[stream] = dots[stream]


def pre_apply_mix_forward(x: Tensor, pre: Tensor, out: Tensor) -> None:
    tokens, split, sizes = over_streams(x)
    run(_pre_apply_mix_forward, tokens, split, **reads(x=x, pre=pre), **writes(out=out), **sizes)


def pre_apply_mix_backward(
    grad: Tensor, x: Tensor, pre: Tensor | None, grad_x: Tensor | None, grad_pre: Tensor
) -> None:
    tokens, split, sizes = over_streams(x)
    operands = reads(x=x, grad=grad, pre=pre) | writes(grad_x=grad_x, grad_pre=grad_pre)
    run(_pre_apply_mix_backward, tokens, split, **operands, **sizes)


def pre_grad(grad: Tensor, x: Tensor, grad_pre: Tensor) -> None:
    pre_apply_mix_backward(grad, x, None, None, grad_pre)
