"""sinkhorn_step on a matrix [R, w]: its rows normalised, and the columns' sums of squares after that."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Sums, reads, whole, writes
from nnkit.kernels.tilelang.partial_sums import column_total, run_over_columns
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.sinkhorn.listed_rows import listed, own_row
from nnkit.kernels.tilelang.sinkhorn.scaled import load_scaled, scaled_norm
from nnkit.kernels.tilelang.team import Expr, Row, Team


@T.macro
def _step(
    team: Team,
    matrix: Row,
    sources: Row | None,
    row_scale: Row,
    row_norm: Row,
    next_row_scale: Row,
    col_scale: Row,
    col_sumsq: Row,
    eps: Expr,
    width: int,
) -> None:
    source = own_row(matrix, sources, width)
    norm = scaled_norm(team, source, row_scale, col_scale, width)
    if team.lane == 0:
        row_norm[0], next_row_scale[0] = norm, row_scale[0] / (norm + eps)
    for column in team.columns(width):
        values, sums = load_scaled(team, source, row_scale, col_scale, column), col_sumsq.load(column)
        for cell in T.unroll(team.vector):
            unit = values[0, cell] / (norm + eps)
            sums[0, cell] += unit * unit
        col_sumsq.store(column, sums)


@T.macro
def _finish_columns(
    team: Team, partials: Row, count: Expr, width: int, col_scale: Row, col_sumsq: Row, next_col_scale: Row, eps: Expr
) -> None:
    total = column_total(team, partials, count, width)
    if team.lane == 0:
        col_sumsq[0] = total
        # An empty column's scale would overflow within a few rounds.
        next_col_scale[0] = T.Select(total > 0.0, col_scale[0] / (T.sqrt(total) + eps), 0.0)


def step(
    matrix: Tensor,
    row_scale: Tensor,
    col_scale: Tensor,
    eps: float,
    sources: Tensor | None,
    row_norm: Tensor,
    col_sumsq: Tensor,
    next_row_scale: Tensor,
    next_col_scale: Tensor,
) -> None:
    rows, width = len(row_scale), matrix.shape[1]
    operands = listed(sources, reads, matrix=matrix) | reads(sources=sources, row_scale=row_scale)
    operands |= writes(row_norm=row_norm, next_row_scale=next_row_scale) | whole(col_scale=col_scale)
    partials = run(_step, rows, Split(width, matrix.dtype), **operands, col_sumsq=Sums(width), eps=eps, width=width)
    columns = reads(col_scale=col_scale) | writes(col_sumsq=col_sumsq, next_col_scale=next_col_scale)
    run_over_columns(_finish_columns, partials, **columns, eps=eps)
