"""sinkhorn_momentum_update, on rows. In a step it also gives the direction's row norms, and can be skipped."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import reads, updates, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.sinkhorn.listed_rows import listed, own_row
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled

_WIDTH = 1024


@T.macro
def _momentum_update(
    team: Team,
    grad: Row | None,
    buffer: Row,
    direction: Row,
    ids: Row | None,
    row_decay: Row | None,
    row_norm: Row | None,
    momentum_norm: Row | None,
    finite: Row | None,
    beta: Expr,
    one_less_beta: Expr,
    nesterov: bool,
    width: int,
) -> None:
    held, squares = own_row(buffer, ids, width), filled(1 if momentum_norm is None else 2)
    decay = None if row_decay is None else own_row(row_decay, ids, 1)[0]
    for column in team.columns(width):
        grads, momentum, ahead = (direction if grad is None else grad).load(column), held.load(column), team.empty()
        for cell in T.unroll(team.vector):
            fresh = one_less_beta * grads[0, cell]
            updated = (beta if decay is None else decay) * momentum[0, cell] + fresh
            ahead[0, cell] = beta * updated + fresh if nesterov else updated
            if finite is not None:
                ahead[0, cell] = T.Select(finite[0] != 0, ahead[0, cell], 0.0)
            momentum[0, cell] = updated if finite is None else T.Select(finite[0] != 0, updated, momentum[0, cell])
            squares[0] += ahead[0, cell] * ahead[0, cell]
            if momentum_norm is not None:
                squares[1] += updated * updated
        held.store(column, momentum)
        direction.store(column, ahead)
    if row_norm is not None:
        team.sum(squares)
        if team.lane == 0:
            row_norm[0] = T.sqrt(squares[0])
            if momentum_norm is not None:
                momentum_norm[0] = T.sqrt(squares[1])


def update_rows(
    grad: Tensor | None,
    buffer: Tensor,
    direction: Tensor,
    beta: float,
    nesterov: bool,
    row_norm: Tensor | None = None,
    finite: Tensor | None = None,
    *,
    ids: Tensor | None = None,
    row_decay: Tensor | None = None,
    momentum_norm: Tensor | None = None,
) -> None:
    """Without `grad`, `direction` comes holding it. The rows `ids` of `buffer` decay by their `row_decay`, not by β."""
    rows, width = direction.shape
    operands = reads(grad=grad, ids=ids) | listed(ids, updates, buffer=buffer)
    operands |= (updates if grad is None else writes)(direction=direction)
    operands |= writes(row_norm=row_norm, momentum_norm=momentum_norm) | whole(row_decay=row_decay, finite=finite)
    settings = {"beta": beta, "one_less_beta": 1 - beta, "nesterov": nesterov, "width": width}
    run(_momentum_update, rows, Split(width, direction.dtype), **operands, **settings)


def momentum_update(grad: Tensor, buffer: Tensor, beta: float, nesterov: bool, direction: Tensor) -> None:
    # Two fixed widths serve every shape, so a new one compiles nothing.
    end = grad.numel() // _WIDTH * _WIDTH
    for part, width in ((slice(end), _WIDTH), (slice(end, None), 1)):
        grads, buffers, directions = (each.view(-1)[part].view(-1, width) for each in (grad, buffer, direction))
        update_rows(grads, buffers, directions, beta, nesterov)
