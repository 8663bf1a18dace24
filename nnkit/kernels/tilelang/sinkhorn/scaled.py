"""A row of U = diag(row_scale)·matrix·diag(col_scale), which is never stored."""

import tilelang.language.common as T
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled


@T.macro
def load_scaled(team: Team, matrix: Row, row_scale: Row, col_scale: Row, column: Expr) -> Local:
    """A row whose scale is 0 gives 0, whatever it holds. A branch would spare its loads, but make the others wait."""
    values, scales = matrix.load(column), col_scale.load(column)
    for cell in T.unroll(team.vector):
        values[0, cell] = T.Select(row_scale[0] != 0.0, values[0, cell] * row_scale[0] * scales[0, cell], 0.0)
    return values


@T.macro
def scaled_norm(team: Team, matrix: Row, row_scale: Row, col_scale: Row, width: int) -> Expr:
    squares = filled(1)
    for column in team.columns(width):
        values = load_scaled(team, matrix, row_scale, col_scale, column)
        for cell in T.unroll(team.vector):
            squares[0] += values[0, cell] * values[0, cell]
    team.sum(squares)
    return T.sqrt(squares[0])
