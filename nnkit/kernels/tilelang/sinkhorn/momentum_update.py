"""sinkhorn_momentum_update, on rows. In a step it also gives the direction's row norms, and can be skipped."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import reads, updates, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled

_WIDTH = 1024


@T.macro
def _momentum_update(
    team: Team,
    grad: Row,
    buffer: Row,
    direction: Row,
    row_norm: Row | None,
    finite: Row | None,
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
            updated = beta * momentum[0, cell] + fresh
            ahead[0, cell] = beta * updated + fresh if nesterov else updated
            if finite is not None:
                ahead[0, cell] = T.Select(finite[0] != 0, ahead[0, cell], 0.0)
            momentum[0, cell] = updated if finite is None else T.Select(finite[0] != 0, updated, momentum[0, cell])
            squares[0] += ahead[0, cell] * ahead[0, cell]
        buffer.store(column, momentum)
        direction.store(column, ahead)
    if row_norm is not None:
        team.sum(squares)
        if team.lane == 0:
            row_norm[0] = T.sqrt(squares[0])


def update_rows(
    grad: Tensor,
    buffer: Tensor,
    direction: Tensor,
    beta: float,
    nesterov: bool,
    row_norm: Tensor | None = None,
    finite: Tensor | None = None,
) -> None:
    rows, width = grad.shape
    operands = reads(grad=grad) | updates(buffer=buffer) | writes(direction=direction, row_norm=row_norm)
    settings = {"beta": beta, "one_less_beta": 1 - beta, "nesterov": nesterov, "width": width}
    run(_momentum_update, rows, Split(width, direction.dtype), **operands, **whole(finite=finite), **settings)


def momentum_update(grad: Tensor, buffer: Tensor, beta: float, nesterov: bool, direction: Tensor) -> None:
    # Two fixed widths serve every shape, so a new one compiles nothing.
    end = grad.numel() // _WIDTH * _WIDTH
    for part, width in ((slice(end), _WIDTH), (slice(end, None), 1)):
        grads, buffers, directions = (each.view(-1)[part].view(-1, width) for each in (grad, buffer, direction))
        update_rows(grads, buffers, directions, beta, nesterov)
