"""The last normalisation of the rows of U = diag(row_scale)·matrix·diag(col_scale)."""

import math

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit.functional.sinkhorn.step import check_scaled_matrix, unit_rows


def check_sinkhorn_finalize(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor | None
) -> None:
    check_scaled_matrix(matrix, row_scale, col_scale, eps)
    check.number("alpha", alpha, low=-math.inf)
    if out is not None:
        check.tensor("out", out, matrix.shape, device=matrix.device)
        check.writable("out", out)


@torch.no_grad()
def sinkhorn_finalize(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor | None = None
) -> Tensor:
    """alpha·U with each row divided by (its norm + eps), in float32 or in `out`, which may be `matrix`."""
    check_sinkhorn_finalize(matrix, row_scale, col_scale, eps, alpha, out)
    result = unit_rows(matrix, row_scale, col_scale, eps)[0].mul_(alpha)
    return result if out is None else out.copy_(result)
