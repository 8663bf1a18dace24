"""mhc_expand: x [T, d] copied into every stream of [T, n, d]."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import over_streams, run
from nnkit.kernels.tilelang.operands import reads, writes
from nnkit.kernels.tilelang.team import Row, Team


@T.macro
def _expand_forward(team: Team, x: Row, out: Row, streams: int, width: int) -> None:
    for column in team.columns(width):
        xs = x.load(column)
        for stream in T.unroll(streams):
            out.store(stream * width + column, xs)


@T.macro
def _expand_backward(team: Team, grad: Row, out: Row, streams: int, width: int) -> None:
    for column in team.columns(width):
        grads, total = grad.load(column, streams, width), team.empty()
        for cell in T.unroll(team.vector):
            total[0, cell] = 0.0
            for stream in T.unroll(streams):
                total[0, cell] += grads[stream, cell]
        out.store(column, total)


def expand_forward(x: Tensor, streams: int, out: Tensor) -> None:
    tokens, split, sizes = over_streams(out)
    run(_expand_forward, tokens, split, **reads(x=x), **writes(out=out), **sizes)


def expand_backward(grad: Tensor, out: Tensor) -> None:
    tokens, split, sizes = over_streams(grad)
    run(_expand_backward, tokens, split, **reads(grad=grad), **writes(out=out), **sizes)
