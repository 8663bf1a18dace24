"""The gradients of x and fn from that of the projection. That of x includes what comes through pre and comb."""

import math
from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.mhc.fn_backward import fn_backward
from nnkit.kernels.tilelang.mhc.patches import COLUMNS, Patch, along_fn, count_patches, own_patch, tokens_at_once
from nnkit.kernels.tilelang.operands import Number, whole
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team


@T.macro
def _past_projection(
    team: Team,
    grads: Local,
    at: Expr,
    token: Expr,
    column: Expr,
    streams: int,
    width: int,
    x: Row,
    x_factor: Row,
    pre: Row | None,
    grad_mixed: Row | None,
    comb: Row | None,
    grad_out: Row | None,
) -> None:
    """Starts token `at` of `grads` with the terms that need no fn."""
    xs = x.load(token * streams * width + column, streams, width)
    for i, cell in team.cells(streams):
        grads[at * streams + i, cell] = x_factor[token] * xs[i, cell]
    if pre is not None and grad_mixed is not None:
        through_mix = grad_mixed.load(token * width + column)
        for i, cell in team.cells(streams):
            grads[at * streams + i, cell] += pre[token * streams + i] * through_mix[0, cell]
    if comb is not None and grad_out is not None:
        through_update = grad_out.load(token * streams * width + column, streams, width)
        combs = comb.gather(lambda i: (token * streams + i) * streams, streams, streams)
        for i, cell in team.cells(streams):
            for j in T.unroll(streams):
                grads[at * streams + i, cell] += combs[i, j] * through_update[j, cell]


@T.macro
def _add_projection(
    team: Team, grads: Local, patch: Patch, column: Expr, grad: Row, fn: Row, mixes: int, streams: int, width: int
) -> None:
    step = math.gcd(mixes, 4)
    for turn in T.serial(mixes // step):
        factors = patch.load(grad, mixes, turn * step, step)
        for mix in T.unroll(step):
            weights = fn.load((turn * step + mix) * streams * width + column, streams, width)
            for at in T.unroll(patch.tile):
                for i, cell in team.cells(streams):
                    grads[at * streams + i, cell] += factors[at, mix] * weights[i, cell]


@T.macro
def _streams_grad(
    team: Team, grad: Row, fn: Row, out: Row, tokens: Expr, tile: int, mixes: int, streams: int, width: int, **rest: Any
) -> None:
    patch = own_patch(team, tokens, tile, -(-width // COLUMNS))
    for offset in team.columns(COLUMNS):
        column = patch.part * COLUMNS + offset
        if column < width and patch.has(0):
            grads, own = team.empty(tile * streams), team.empty(streams)
            for at in T.unroll(tile):
                _past_projection(team, grads, at, patch.token(at), column, streams, width, **rest)
            _add_projection(team, grads, patch, column, grad, fn, mixes, streams, width)
            for at in T.unroll(tile):
                for i, cell in team.cells(streams):
                    own[i, cell] = grads[at * streams + i, cell]
                if patch.has(at):
                    out.store((patch.first + at) * streams * width + column, own, width)


def project_backward(x: Tensor, grad: Tensor, fn: Tensor, x_factor: Tensor, *rest: Any) -> None:
    pre, grad_mixed, comb, grad_out, grad_x, grad_fn = rest
    (streams, width), tokens, tile = x.shape[-2:], x.shape[:-2].numel(), tokens_at_once(x, 4 * x.shape[-2])
    fn_backward(x, grad, grad_fn)
    operands = whole(x=x, grad=grad, fn=fn, out=grad_x, x_factor=x_factor)
    operands |= whole(pre=pre, grad_mixed=grad_mixed, comb=comb, grad_out=grad_out)
    sizes = {"tokens": Number(tokens), "tile": tile, "mixes": len(fn), "streams": streams, "width": width}
    run(_streams_grad, count_patches(tokens, tile, -(-width // COLUMNS)), along_fn(width), **operands, **sizes)
