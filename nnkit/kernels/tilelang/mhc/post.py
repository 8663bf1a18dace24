"""mhc_post: out_j = post_j·y + Σᵢ comb[i, j]·xᵢ, for y [T, d], x [T, n, d], post [T, n] and comb [T, n, n]."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import over_streams, run
from nnkit.kernels.tilelang.operands import reads, writes
from nnkit.kernels.tilelang.team import Local, Row, Team, filled


@T.macro
def updated(team: Team, xs: Local, ys: Local, post: Row, comb: Row, streams: int) -> Local:
    values, posts = team.empty(streams), post.gather(lambda _: 0, 1, streams)
    combs = comb.gather(lambda i: i * streams, streams, streams)
    for j, cell in team.cells(streams):
        # Of a sum of two products, a compiler may fuse either. From 0, every kernel gets the same bits.
        values[j, cell] = 0.0
        values[j, cell] += posts[0, j] * ys[0, cell]
        for i in T.unroll(streams):
            values[j, cell] += combs[i, j] * xs[i, cell]
    return values


@T.macro
def _post_forward(team: Team, x: Row, out: Row, y: Row, post: Row, comb: Row, streams: int, width: int) -> None:
    for column in team.columns(width):
        out.store(column, updated(team, x.load(column, streams, width), y.load(column), post, comb, streams), width)


@T.macro
def _post_backward(
    team: Team,
    grad: Row,
    x: Row,
    grad_x: Row | None,
    y: Row,
    grad_y: Row,
    post: Row,
    comb: Row | None,
    grad_post: Row,
    grad_comb: Row,
    streams: int,
    width: int,
) -> None:
    # The gradient of comb, and then that of post as one more row.
    dots = filled((streams + 1) * streams)
    for column in team.columns(width):
        grads, xs, ys = grad.load(column, streams, width), x.load(column, streams, width), y.load(column)
        for i, cell in team.cells(streams):
            for j in T.unroll(streams):
                dots[i * streams + j] += xs[i, cell] * grads[j, cell]
        if grad_x is not None and comb is not None:
            for_x = team.empty(streams)
            for i, cell in team.cells(streams):
                for_x[i, cell] = 0.0
                for j in T.unroll(streams):
                    for_x[i, cell] += comb[i * streams + j] * grads[j, cell]
            grad_x.store(column, for_x, width)
        for_y = team.empty()
        for cell in T.unroll(team.vector):
            for_y[0, cell] = 0.0
            for j in T.unroll(streams):
                for_y[0, cell] += post[j] * grads[j, cell]
                dots[streams * streams + j] += ys[0, cell] * grads[j, cell]
        grad_y.store(column, for_y)
    team.sum(dots)
    if team.lane == 0:
        for j in T.unroll(streams):
            grad_post[j] = dots[streams * streams + j]
        for at in T.unroll(streams * streams):
            grad_comb[at] = dots[at]


def post_forward(y: Tensor, x: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    tokens, split, sizes = over_streams(x)
    run(_post_forward, tokens, split, **reads(x=x, y=y, post=post, comb=comb), **writes(out=out), **sizes)


def post_backward(
    grad: Tensor,
    y: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
    grad_y: Tensor,
    grad_x: Tensor | None,
    grad_post: Tensor,
    grad_comb: Tensor,
) -> None:
    tokens, split, sizes = over_streams(x)
    grads = writes(grad_x=grad_x, grad_y=grad_y, grad_post=grad_post, grad_comb=grad_comb)
    run(_post_backward, tokens, split, **reads(grad=grad, x=x, y=y, post=post, comb=comb), **grads, **sizes)


def post_branch_grads(grad: Tensor, y: Tensor, x: Tensor, post: Tensor, grad_y: Tensor, *grad_mixes: Tensor) -> None:
    post_backward(grad, y, x, post, None, grad_y, None, *grad_mixes)
