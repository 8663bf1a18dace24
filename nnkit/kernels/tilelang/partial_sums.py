"""Adds up the sums that each team kept, in a fixed order. Atomics would change the bits from run to run."""

from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, whole
from nnkit.kernels.tilelang.plan import WARP, Split
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled


@T.macro
def column_total(team: Team, partials: Row, count: Expr, width: int) -> Expr:
    """The total of column `team.row` of `partials` [count, width]."""
    total = filled(1)
    for turn in T.serial(T.cast(T.truncdiv(count + team.lanes - 1, team.lanes), "int32")):
        at = T.cast(turn * team.lanes + team.lane, "int64")
        if at < count:
            total[0] += partials[at * width + team.row]
    team.sum(total)
    return total[0]


def run_over_columns(body: Any, partials: Tensor, **arguments: Any) -> None:
    """Run `body(team, partials, count, width, ...)` with one row for each column of `partials`."""
    count, width = partials.shape
    run(body, width, Split(WARP), **whole(partials=partials), count=Number(count), width=width, **arguments)
