"""A sparse step's kernels take the rows of a table that a list of ids names, and reach them in device memory."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.operands import whole
from nnkit.kernels.tilelang.team import Expr, Local, Row


def listed(ids: Tensor | None, role: Callable[..., dict[str, Any]], **table: Tensor) -> dict[str, Any]:
    """The operand for a table, which has `role` if there is no list."""
    return (role if ids is None else whole)(**table)


class _ListedRow(Row):
    def __init__(self, table: Row, start: Expr) -> None:
        super().__init__(table.team, table.buffer)
        self.start = start

    def __getitem__(self, column: Expr) -> Expr:
        return super().__getitem__(self.start + column)

    def __setitem__(self, column: Expr, value: Expr) -> None:
        super().__setitem__(self.start + column, value)

    def gather(self, start: Callable[[Expr], Expr], parts: int, length: int = 0) -> Local:
        return super().gather(lambda part: self.start + start(part), parts, length)

    def store(self, column: Expr, values: Local, stride: int = 0) -> None:
        super().store(self.start + column, values, stride)


@T.macro
def _start(table: Row, ids: Row, width: int) -> Expr:
    # An id out of range has been reported, and must only not be followed.
    number = T.min(T.max(ids[0], 0), T.truncdiv(table.buffer.shape[0], width) - 1)
    # The product stays outside the variable, where TileLang sees that vectors are aligned.
    return number * width


def own_row(table: Row, ids: Row | None, width: int) -> Row:
    """The team's row of a `listed` operand."""
    return table if ids is None else _ListedRow(table, _start(table, ids, width))
