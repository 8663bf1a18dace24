"""One round of balancing U = diag(row_scale)·matrix·diag(col_scale)."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype


def check_table(name: str, table: Tensor) -> None:
    check.tensor(name, table, (..., "width"))
    if table.ndim != 2:
        raise ValueError(f"{name}: expected a matrix [rows, width], got shape {list(table.shape)}")


def check_scaled_matrix(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> None:
    check_table("matrix", matrix)
    check.tensor("row_scale", row_scale, matrix.shape[:1], dtypes=check.WIDE_FLOATS, device=matrix.device)
    check.tensor("col_scale", col_scale, matrix.shape[1:], dtypes=check.WIDE_FLOATS, device=matrix.device)
    check.number("eps", eps, open_low=True)


def unit_rows(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """U with each row divided by (its norm + eps), and those norms."""
    scaled = matrix.to(compute_dtype(matrix, row_scale, col_scale)) * row_scale.unsqueeze(1) * col_scale
    row_norm = torch.linalg.vector_norm(scaled, dim=1)
    return scaled.div_((row_norm + eps).unsqueeze(1)), row_norm


def check_sinkhorn_step(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> None:
    check_scaled_matrix(matrix, row_scale, col_scale, eps)
    check.writable("row_scale", row_scale)


@torch.no_grad()
def sinkhorn_step(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Divide row_scale in place by (U's row norms + eps).

    Returns those norms [rows], and each column's sum of squares [width] under the new row_scale.
    """
    check_sinkhorn_step(matrix, row_scale, col_scale, eps)
    unit, row_norm = unit_rows(matrix, row_scale, col_scale, eps)
    row_scale.div_(row_norm + eps)
    return row_norm, unit.square_().sum(0)


def next_col_scale(col_scale: Tensor, col_sumsq: Tensor, eps: float) -> Tensor:
    # An empty column's scale would overflow within a few rounds.
    return (col_scale / (col_sumsq.sqrt() + eps)).where(col_sumsq > 0, 0.0)
