"""The gradient of fn: that of the projection, transposed, times x. A row is a run of tokens by some columns."""

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.mhc.patches import COLUMNS, along_fn, mixes_at_once
from nnkit.kernels.tilelang.operands import Number, whole
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team

# Runs are short enough to give so many rows, and to stay accurate.
_ROWS, _SHORTEST_RUN, _LONGEST_RUN = 4096, 32, 2048
# Tokens whose loads are in flight together.
_UNROLL = 8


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
    groups, pieces = mixes // group, -(-length // COLUMNS)
    number = T.truncdiv(team.row, groups * pieces)
    part = T.cast(T.truncmod(team.row, groups * pieces), "int32")
    count = T.cast(T.min(run_length, tokens - number * run_length), "int32")
    first, first_mix = number * run_length, T.truncmod(part, groups) * group
    for offset in team.columns(COLUMNS):
        column = T.truncdiv(part, groups) * COLUMNS + offset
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


def fn_backward(x: Tensor, grad: Tensor, out: Tensor) -> None:
    (mixes, length), tokens, group = out.shape, x.shape[:-2].numel(), mixes_at_once(len(out))
    parts = mixes // group * -(-length // COLUMNS)
    run_length = min(max(-(-tokens * parts // _ROWS), _SHORTEST_RUN), _LONGEST_RUN)
    partials = out.new_empty(-(-tokens // run_length), mixes, length)
    operands = whole(x=x, grad=grad, partials=partials) | {"tokens": Number(tokens), "run_length": Number(run_length)}
    run(_fn_grad, len(partials) * parts, along_fn(length), **operands, group=group, mixes=mixes, length=length)
    torch.sum(partials, 0, out=out)
