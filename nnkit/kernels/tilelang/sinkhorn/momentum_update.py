"""sinkhorn_momentum_update on tables [R, w], with the direction's row norms."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import reads, updates, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled


@T.macro
def _momentum_update(
    team: Team,
    grad: Row,
    buffer: Row,
    direction: Row,
    row_norm: Row,
    beta: Expr,
    one_less_beta: Expr,
    nesterov: bool,
    width: int,
) -> None:
    squares = filled(1)
    for column in team.columns(width):
        grads, momentum, ahead = grad.load(column), buffer.load(column), team.empty()
        for cell in T.unroll(team.vector):
            fresh = one_less_beta * grads[0, cell]
            momentum[0, cell] = beta * momentum[0, cell] + fresh
            ahead[0, cell] = beta * momentum[0, cell] + fresh if nesterov else momentum[0, cell]
            squares[0] += ahead[0, cell] * ahead[0, cell]
        buffer.store(column, momentum)
        direction.store(column, ahead)
    team.sum(squares)
    if team.lane == 0:
        row_norm[0] = T.sqrt(squares[0])


def momentum_update(
    grad: Tensor, buffer: Tensor, beta: float, nesterov: bool, direction: Tensor, row_norm: Tensor
) -> None:
    rows, width = grad.shape
    operands = reads(grad=grad) | updates(buffer=buffer) | writes(direction=direction, row_norm=row_norm)
    settings = {"beta": beta, "one_less_beta": 1 - beta, "nesterov": nesterov, "width": width}
    run(_momentum_update, rows, Split(width, direction.dtype), **operands, **settings)
