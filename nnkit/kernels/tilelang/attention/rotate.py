"""Norm and rotation, with a head as a row."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled


def _whole_pairs(team: Team, width: int) -> Iterator[tuple[Expr, int]]:
    """Loops over a thread's columns, with how many parts to load at each. A pair must not fall to two threads."""
    parts = 2 if team.vector == 1 else 1
    for column in team.columns(width // parts):
        yield column * parts, parts


@T.macro
def _dot(team: Team, left: Row, right: Row, width: int) -> Expr:
    total = filled(1)
    for column in team.columns(width):
        lefts, rights = left.load(column), right.load(column)
        for cell in T.unroll(team.vector):
            total[0] += lefts[0, cell] * rights[0, cell]
    team.sum(total)
    return total[0]


@T.macro
def _turn(team: Team, values: Local, first: Expr, turns: Row, token: Expr, sign: Expr, pairs: int) -> None:
    """Turns the pairs in `values`. They are numbered from `first`, and those below 0 stay."""
    parts = int(values.shape[0])
    for at in T.unroll(parts * team.vector // 2):
        if first + at >= 0:
            cos = turns[token * (2 * pairs) + first + at]
            sin = turns[token * (2 * pairs) + pairs + first + at] * sign
            even, odd = values[0, 2 * at], values[parts - 1, 2 * at + 2 - parts]
            values[0, 2 * at] = even * cos - odd * sin
            values[parts - 1, 2 * at + 2 - parts] = odd * cos + even * sin


@T.macro
def _rotate(
    team: Team,
    x: Row,
    out: Row,
    rstd: Row | None,
    turns: Row | None,
    heads: Expr,
    sign: Expr,
    eps: Expr,
    pairs: int,
    width: int,
) -> None:
    token, gain = filled(1, T.truncdiv(team.row, heads), "int64"), filled(1, 1.0)
    if rstd is not None:
        gain[0] = 1.0 / T.sqrt(_dot(team, x, x, width) / width + eps)
        if team.lane == 0:
            rstd[0] = gain[0]
    for column, parts in _whole_pairs(team, width):
        values = x.load(column, parts, 1)
        for part, cell in team.cells(parts):
            values[part, cell] *= gain[0]
        if turns is not None:
            _turn(team, values, column // 2 - (width // 2 - pairs), turns, token[0], sign, pairs)
        out.store(column, values, 1)


@T.macro
def _norm_and_rotate_backward(
    team: Team,
    grad: Row,
    out: Row,
    rstd: Row,
    grad_x: Row,
    turns: Row | None,
    heads: Expr,
    sign: Expr,
    pairs: int,
    width: int,
) -> None:
    token = filled(1, T.truncdiv(team.row, heads), "int64")
    # A rotation keeps lengths and angles, so the norm's gradient can be taken on its far side.
    along = _dot(team, grad, out, width) / width
    for column, parts in _whole_pairs(team, width):
        values, outs = grad.load(column, parts, 1), out.load(column, parts, 1)
        for part, cell in team.cells(parts):
            values[part, cell] = (values[part, cell] - outs[part, cell] * along) * rstd[0]
        if turns is not None:
            _turn(team, values, column // 2 - (width // 2 - pairs), turns, token[0], sign, pairs)
        grad_x.store(column, values, 1)


def _over_heads(x: Tensor, turns: Tensor, back: bool) -> tuple[int, Split, dict[str, Any]]:
    (heads, width), pairs = x.shape[-2:], turns.shape[-1]
    settings = {"heads": Number(heads), "sign": -1.0 if back else 1.0, "pairs": pairs, "width": width}
    return x.shape[:-1].numel(), Split(width, x.dtype), whole(turns=turns if pairs else None) | settings


def rotate_forward(x: Tensor, turns: Tensor, inverse: bool, out: Tensor) -> None:
    norm_and_rotate_forward(x, turns, inverse, 0.0, out, None)


def norm_and_rotate_forward(
    x: Tensor, turns: Tensor, inverse: bool, eps: float, out: Tensor, rstd: Tensor | None
) -> None:
    rows, split, settings = _over_heads(x, turns, inverse)
    run(_rotate, rows, split, **reads(x=x), **writes(out=out, rstd=rstd), **settings, eps=eps)


def norm_and_rotate_backward(
    grad: Tensor, turns: Tensor, inverse: bool, out: Tensor, rstd: Tensor, grad_x: Tensor
) -> None:
    rows, split, settings = _over_heads(out, turns, not inverse)
    operands = reads(grad=grad, out=out, rstd=rstd) | writes(grad_x=grad_x)
    run(_norm_and_rotate_backward, rows, split, **operands, **settings)
