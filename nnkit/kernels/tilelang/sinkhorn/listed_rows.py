"""A sparse step's kernels take the rows of a table that a list of ids names, and reach them in device memory."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.operands import whole
from nnkit.kernels.tilelang.team import Expr, Local, Row, filled


def listed(ids: Tensor | None, role: Callable[..., dict[str, Any]], **table: Tensor) -> dict[str, Any]:
    """The operand for a table, which has `role` if there is no list."""
    return (role if ids is None else whole)(**table)


class _ListedRow(Row):
    def __init__(self, table: Row, number: Local, width: int) -> None:
        super().__init__(table.team, table.buffer)
        self.number, self.width = number, width

    def __getitem__(self, column: Expr) -> Expr:
        return super().__getitem__(self.number[0] * self.width + column)

    def __setitem__(self, column: Expr, value: Expr) -> None:
        super().__setitem__(self.number[0] * self.width + column, value)

    def load(self, column: Expr, parts: int = 1, stride: int = 0) -> Local:
        return super().load(self.number[0] * self.width + column, parts, stride)

    def store(self, column: Expr, values: Local, stride: int = 0) -> None:
        super().store(self.number[0] * self.width + column, values, stride)


def own_row(table: Row, ids: Row | None, width: int) -> Row:
    """The team's row of a `listed` operand."""
    if ids is None:
        return table
    # An id out of range has been reported, and must only not be followed.
    last_row = T.truncdiv(table.buffer.shape[0], width) - 1
    return _ListedRow(table, filled(1, T.min(T.max(ids[0], 0), last_row), "int64"), width)
