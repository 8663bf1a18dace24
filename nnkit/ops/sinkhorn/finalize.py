"""sinkhorn_finalize, in one pass."""

from typing import Any

from torch import Tensor

from nnkit.functional.sinkhorn import finalize as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel


@kernel(mutates=("out",))
def finalize(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor) -> None:
    """Fills `out`."""


@kernel(mutates=("weight",))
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
    """Decays the rows `targets` of `weight`, and subtracts lr times what `finalize` would give for `sources`."""


@op(eager.sinkhorn_finalize, eager.check_sinkhorn_finalize)
def sinkhorn_finalize(backend: str, matrix: Tensor, *rest: Any) -> Tensor:
    row_scale, col_scale, eps, alpha, out = rest
    out = floats(matrix, *matrix.shape) if out is None else out
    finalize(backend, matrix, row_scale, col_scale, eps, alpha, out)
    return out
