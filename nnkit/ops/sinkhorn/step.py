"""sinkhorn_step, in one read of the matrix."""

import torch
from torch import Tensor

from nnkit.functional.sinkhorn import step as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like


@kernel()
def step(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, sources: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row norms, column sums of squares, and the row and column scales of the next round.

    `sources` lists the rows of `matrix` that take part; by default all do.
    """
    return like(row_scale), like(col_scale), like(row_scale), like(col_scale)


@op(eager.sinkhorn_step, eager.check_sinkhorn_step)
@torch.no_grad()
def sinkhorn_step(
    backend: str, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    row_norm, col_sumsq, next_row_scale, _ = step(backend, matrix, row_scale, col_scale, eps, None)
    row_scale.copy_(next_row_scale)
    return row_norm, col_sumsq
