"""The gradients of x and fn from that of the projection. That of x includes what comes through pre and comb."""

import math
from typing import Any

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.mhc.patches import Patch, along_fn, count_patches, mixes_at_once, own_patch, tokens_at_once
from nnkit.kernels.tilelang.operands import Number, whole
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team

# The columns of a patch: one vector for each thread of a CUDA warp.
_COLUMNS = 128
# The gradient of fn is summed over runs of tokens. They are short enough to give so many patches, and to stay accurate.
_FN_PATCHES, _SHORTEST_RUN, _LONGEST_RUN = 4096, 32, 2048
# Tokens whose loads are in flight together.
_UNROLL = 8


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
    tile, step = int(grads.shape[0]) // streams, math.gcd(mixes, 4)
    for turn in T.serial(mixes // step):
        factors = grad.gather(lambda at, turn=turn: patch.token(at) * mixes + turn * step, tile, step)
        for mix in T.unroll(step):
            weights = fn.load((turn * step + mix) * streams * width + column, streams, width)
            for at in T.unroll(tile):
                for i, cell in team.cells(streams):
                    grads[at * streams + i, cell] += factors[at, mix] * weights[i, cell]


@T.macro
def _streams_grad(
    team: Team, grad: Row, fn: Row, out: Row, tokens: Expr, tile: int, mixes: int, streams: int, width: int, **rest: Any
) -> None:
    patch = own_patch(team, tokens, tile, -(-width // _COLUMNS))
    for offset in team.columns(_COLUMNS):
        column = patch.part * _COLUMNS + offset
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


@T.macro
def _add_tokens(
    team: Team,
    sums: Local,
    first: Expr,
    count: int,
    x: Row,
    column: Expr,
    length: int,
    grad: Row,
    mix: Expr,
    mixes: int,
) -> None:
    group, xs = int(sums.shape[0]), x.load(first * length + column, count, length)
    factors = grad.gather(lambda at: (first + at) * mixes + mix, count, group)
    for at in T.unroll(count):
        for own, cell in team.cells(group):
            sums[own, cell] += factors[at, own] * xs[at, cell]


@T.macro
def _fn_grad(
    team: Team, x: Row, grad: Row, partials: Row, tokens: Expr, run_length: Expr, group: int, mixes: int, length: int
) -> None:
    groups, pieces = mixes // group, -(-length // _COLUMNS)
    number = T.truncdiv(team.row, groups * pieces)
    part = T.cast(T.truncmod(team.row, groups * pieces), "int32")
    count = T.cast(T.min(run_length, tokens - number * run_length), "int32")
    first, first_mix = number * run_length, T.truncmod(part, groups) * group
    for offset in team.columns(_COLUMNS):
        column = T.truncdiv(part, groups) * _COLUMNS + offset
        if column < length:
            sums = team.empty(group)
            for mix, cell in team.cells(group):
                sums[mix, cell] = 0.0
            operands = (x, column, length, grad, first_mix, mixes)
            for turn in T.serial(T.truncdiv(count, _UNROLL)):
                _add_tokens(team, sums, first + turn * _UNROLL, _UNROLL, *operands)
            for back in T.serial(T.truncmod(count, _UNROLL)):
                _add_tokens(team, sums, first + count - 1 - back, 1, *operands)
            partials.store((number * mixes + first_mix) * length + column, sums, length)


def _launch_fn_grad(x: Tensor, grad: Tensor, out: Tensor) -> None:
    (mixes, length), tokens, group = out.shape, x.shape[:-2].numel(), mixes_at_once(len(out))
    parts = mixes // group * -(-length // _COLUMNS)
    run_length = min(max(-(-tokens * parts // _FN_PATCHES), _SHORTEST_RUN), _LONGEST_RUN)
    partials = out.new_empty(-(-tokens // run_length), mixes, length)
    operands = whole(x=x, grad=grad, partials=partials) | {"tokens": Number(tokens), "run_length": Number(run_length)}
    run(_fn_grad, len(partials) * parts, along_fn(length), **operands, group=group, mixes=mixes, length=length)
    torch.sum(partials, 0, out=out)


def project_backward(x: Tensor, grad: Tensor, fn: Tensor, x_factor: Tensor, *rest: Any) -> None:
    pre, grad_mixed, comb, grad_out, grad_x, grad_fn = rest
    (streams, width), tokens, tile = x.shape[-2:], x.shape[:-2].numel(), tokens_at_once(x, 4 * x.shape[-2])
    _launch_fn_grad(x, grad, grad_fn)
    operands = whole(x=x, grad=grad, fn=fn, out=grad_x, x_factor=x_factor)
    operands |= whole(pre=pre, grad_mixed=grad_mixed, comb=comb, grad_out=grad_out)
    sizes = {"tokens": Number(tokens), "tile": tile, "mixes": len(fn), "streams": streams, "width": width}
    run(_streams_grad, count_patches(tokens, tile, -(-width // _COLUMNS)), along_fn(width), **operands, **sizes)
