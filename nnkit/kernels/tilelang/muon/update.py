"""The passes before and after the iteration: clipping, momentum and a cast, then decay, the update and its rounding."""

from collections.abc import Iterator

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, reads, updates, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.rounding import key_of_row, rounded_stochastically
from nnkit.kernels.tilelang.team import Expr, Row, Team

_WIDTH = 1024


@T.macro
def _muon_advance(
    team: Team,
    grad: Row,
    buffer: Row,
    direction: Row,
    finite: Row,
    factor: Row | None,
    beta: Expr,
    one_less_beta: Expr,
    nesterov: Expr,
    width: int,
) -> None:
    is_finite, gain = finite[0] != 0, 1.0 if factor is None else factor[0]
    for column in team.columns(width):
        grads, momentum, ahead = grad.load(column), buffer.load(column), team.empty()
        for cell in T.unroll(team.vector):
            fresh = one_less_beta * grads[0, cell] * gain
            updated = beta * momentum[0, cell] + fresh
            ahead[0, cell] = T.Select(is_finite, T.Select(nesterov != 0, beta * updated + fresh, updated), 0.0)
            momentum[0, cell] = T.Select(is_finite, updated, momentum[0, cell])
        buffer.store(column, momentum)
        direction.store(column, ahead)


@T.macro
def _muon_descend(
    team: Team,
    update: Row,
    weight: Row,
    rate: Row,
    seed: Row | None,
    first_row: Expr,
    alpha: Expr,
    weight_decay: Expr,
    width: int,
) -> None:
    step = rate[0]
    if seed is not None:
        row_key = key_of_row(seed[0], first_row + team.row)
    for column in team.columns(width):
        values, weights = update.load(column), weight.load(column)
        for cell in T.unroll(team.vector):
            weights[0, cell] = weights[0, cell] * (1.0 - step * weight_decay) - step * (values[0, cell] * alpha)
            if seed is not None:
                weights[0, cell] = rounded_stochastically(weights[0, cell], row_key, column + cell, weight.dtype)
        weight.store(column, weights)


def _in_fixed_widths(*matrices: Tensor) -> Iterator[list[Tensor]]:
    """Two widths serve every parameter, so a model's many shapes compile nothing more."""
    count = matrices[0].numel()
    for start, end, width in ((0, count - count % _WIDTH, _WIDTH), (count - count % _WIDTH, count, 1)):
        if start < end:
            yield [each.view(-1)[start:end].view(-1, width) for each in matrices]


def advance(
    grad: Tensor, buffer: Tensor, direction: Tensor, finite: Tensor, factor: Tensor | None, beta: float, nesterov: bool
) -> None:
    scalars = whole(finite=finite, factor=None if factor is None else factor.float())
    scalars |= {"beta": beta, "one_less_beta": 1 - beta, "nesterov": Number(int(nesterov))}
    for grads, buffers, directions in _in_fixed_widths(grad, buffer, direction):
        operands = reads(grad=grads) | updates(buffer=buffers) | writes(direction=directions)
        rows, width = grads.shape
        run(_muon_advance, rows, Split(width, torch.float32), **operands, **scalars, width=width)


def descend(
    update: Tensor,
    weight: Tensor,
    rate: Tensor,
    alpha: float,
    weight_decay: float,
    rounding_seed: Tensor | None,
    first_row: int,
) -> None:
    scalars = whole(rate=rate, seed=rounding_seed)
    scalars |= {"first_row": Number(first_row), "alpha": alpha, "weight_decay": weight_decay}
    # The noise follows the parameter's own rows and columns.
    for values, weights in _in_fixed_widths(update, weight) if rounding_seed is None else [[update, weight]]:
        operands = reads(update=values) | updates(weight=weights)
        rows, width = weights.shape
        run(_muon_descend, rows, Split(width, weight.dtype), **operands, **scalars, width=width)
