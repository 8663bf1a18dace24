"""Adds up the values that go to the same row, in float32 and in a fixed order.

A stable sort puts each row's values in one run, which the team at its start sums. Padding and frequent n-grams make
long runs, so the list of n values is cut into blocks of ∛n, and those into groups of ∛n blocks. Of each, the part that
belongs to its first run is summed beforehand. No thread then adds more than about 3·∛n terms in a row.
"""

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled


def _pieces(count: Expr, size: Expr) -> Expr:
    """How many pieces of `size` start below `count`."""
    return T.truncdiv(count + size - 1, size)


@T.macro
def _zeros(team: Team) -> Local:
    total = team.empty()
    for cell in T.unroll(team.vector):
        total[0, cell] = 0.0
    return total


@T.macro
def _add(team: Team, total: Local, values: Row, order: Row | None, span: Local, column: Expr, width: int) -> None:
    """Adds the rows from place `span[0]` up to `span[1]`."""
    for turn in T.serial(T.cast(span[1] - span[0], "int32")):
        source = span[0] + turn if order is None else order[span[0] + turn]
        more = values.load(source * width + column)
        for cell in T.unroll(team.vector):
            total[0, cell] += more[0, cell]


@T.macro
def _span(first: Expr, end: Expr) -> Local:
    """In registers, so that the divisions are not repeated for each column."""
    span = filled(2, first, "int64")
    span[1] = end
    return span


@T.macro
def _sum_blocks(team: Team, values: Row, order: Row, ends: Row, out: Row, size: Expr, unit: Expr, width: int) -> None:
    """A block has `size` of `values`, each of which stands for `unit` places of the sorted list."""
    first = team.row * size
    span = _span(first, T.min(_pieces(ends[first * unit], unit), first + size))
    for column in team.columns(width):
        total = _zeros(team)
        _add(team, total, values, order, span, column, width)
        out.store(column, total)


@T.macro
def _sum_runs(
    team: Team,
    target: Row,
    values: Row,
    order: Row,
    ends: Row,
    blocks: Row,
    groups: Row,
    out: Row,
    size: Expr,
    count: Expr,
    width: int,
) -> None:
    place, row = team.row, target[0]
    if (place == 0 or ends[T.max(place - 1, 0)] == place) and row >= 0 and row < count:
        in_groups = _span(_pieces(place, size * size), _pieces(ends[place], size * size))
        in_blocks = _span(_pieces(place, size), T.min(_pieces(ends[place], size), in_groups[0] * size))
        in_values = _span(place, T.min(ends[place], in_blocks[0] * size))
        for column in team.columns(width):
            total = _zeros(team)
            _add(team, total, values, order, in_values, column, width)
            _add(team, total, blocks, None, in_blocks, column, width)
            _add(team, total, groups, None, in_groups, column, width)
            out.store(row * width + column, total)


def _block_sums(values: Tensor, order: Tensor, ends: Tensor, size: int, unit: int) -> Tensor:
    width = values.shape[1]
    out = values.new_empty(-(-len(values) // size), width, dtype=torch.float32)
    operands = whole(values=values, order=order, ends=ends) | writes(out=out)
    run(_sum_blocks, len(out), Split(width, out.dtype), **operands, size=Number(size), unit=Number(unit), width=width)
    return out


def sum_by_slot(values: Tensor, rows: Tensor, order: Tensor, count: int, out: Tensor) -> None:
    """Value `order[i]` goes to `rows[i]`, which ascend. Writes only the rows of `out` that have a value."""
    (entries, width), ends = values.shape, torch.searchsorted(rows, rows, right=True)
    size = int(entries ** (1 / 3)) + 1
    blocks = _block_sums(values, order, ends, size, 1)
    groups = _block_sums(blocks, torch.arange(len(blocks), device=blocks.device), ends, size, size)
    operands = reads(target=rows) | whole(values=values, order=order, ends=ends, blocks=blocks, groups=groups, out=out)
    numbers = {"size": Number(size), "count": Number(count)}
    run(_sum_runs, entries, Split(width, blocks.dtype), **operands, **numbers, width=width)


def sum_into_rows(values: Tensor, rows: Tensor, num_rows: int, out: Tensor) -> None:
    # There are at most 2³¹ rows, and int32 sorts in half the passes.
    ascending, order = rows.int().sort(stable=True)
    sum_by_slot(values, ascending.long(), order, num_rows, out.zero_())
