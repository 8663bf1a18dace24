"""sinkhorn_finalize on a matrix [R, w], and the optimizer's descent along its result."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import reads, updates, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.rounding import key_of_row, rounded_stochastically
from nnkit.kernels.tilelang.sinkhorn.listed_rows import listed, own_row
from nnkit.kernels.tilelang.sinkhorn.scaled import load_scaled, scaled_norm
from nnkit.kernels.tilelang.team import Expr, Row, Team


@T.macro
def _finalize(
    team: Team, matrix: Row, row_scale: Row, out: Row | None, col_scale: Row, eps: Expr, alpha: Expr, width: int
) -> None:
    norm = scaled_norm(team, matrix, row_scale, col_scale, width)
    for column in team.columns(width):
        values = load_scaled(team, matrix, row_scale, col_scale, column)
        for cell in T.unroll(team.vector):
            values[0, cell] = values[0, cell] / (norm + eps) * alpha
        (matrix if out is None else out).store(column, values)


@T.macro
def _descend(
    team: Team,
    matrix: Row,
    row_scale: Row,
    weight: Row,
    sources: Row | None,
    targets: Row | None,
    col_scale: Row,
    lr: Row,
    seed: Row | None,
    eps: Expr,
    alpha: Expr,
    weight_decay: Expr,
    width: int,
) -> None:
    source, target = own_row(matrix, sources, width), own_row(weight, targets, width)
    norm = scaled_norm(team, source, row_scale, col_scale, width)
    if seed is not None:
        row_key = key_of_row(seed[0], team.row if targets is None else targets[0])
    for column in team.columns(width):
        values, weights = load_scaled(team, source, row_scale, col_scale, column), target.load(column)
        for cell in T.unroll(team.vector):
            balanced = values[0, cell] / (norm + eps) * alpha
            weights[0, cell] = weights[0, cell] * (1.0 - lr[0] * weight_decay) - lr[0] * balanced
            if seed is not None:
                weights[0, cell] = rounded_stochastically(weights[0, cell], row_key, column + cell, weight.dtype)
        target.store(column, weights)


def finalize(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor) -> None:
    rows, width = matrix.shape
    # The compiler takes two operands to be apart.
    in_place = out.data_ptr() == matrix.data_ptr() and out.dtype == matrix.dtype
    operands = (updates if in_place else reads)(matrix=matrix) | writes(out=None if in_place else out)
    operands |= reads(row_scale=row_scale) | whole(col_scale=col_scale)
    run(_finalize, rows, Split(width, matrix.dtype), **operands, eps=eps, alpha=alpha, width=width)


def descend(
    matrix: Tensor,
    row_scale: Tensor,
    col_scale: Tensor,
    eps: float,
    alpha: float,
    weight: Tensor,
    lr: Tensor,
    weight_decay: float,
    rounding_seed: Tensor | None,
    sources: Tensor | None,
    targets: Tensor | None,
) -> None:
    rows, width = len(row_scale), matrix.shape[1]
    operands = listed(sources, reads, matrix=matrix) | listed(targets, updates, weight=weight)
    operands |= reads(row_scale=row_scale, sources=sources, targets=targets)
    operands |= whole(col_scale=col_scale, lr=lr, seed=rounding_seed)
    numbers = {"eps": eps, "alpha": alpha, "weight_decay": weight_decay}
    run(_descend, rows, Split(width, matrix.dtype), **operands, **numbers, width=width)
