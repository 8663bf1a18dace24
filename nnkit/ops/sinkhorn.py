"""The primitives of the Sinkhorn-momentum step. None is differentiable, so none has a Function."""

import torch
from torch import Tensor

from nnkit.functional import sinkhorn as eager
from nnkit.ops._kernel import floats, kernel, like, selector


@kernel("sinkhorn.momentum_update", mutates=("buffer",))
def _momentum_update(grad: Tensor, buffer: Tensor, beta: float, nesterov: bool) -> Tensor:
    return floats(grad, *grad.shape)


@kernel("sinkhorn.step")
def step(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, sources: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row norms, column sums of squares, and the row and column scales of the next round.

    `sources` lists the rows of `matrix` that take part; by default all do.
    """
    return like(row_scale), like(col_scale), like(row_scale), like(col_scale)


@kernel("sinkhorn.finalize", mutates=("out",))
def _finalize(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor) -> None:
    """Fills `out`."""


@kernel("sinkhorn.finalize", mutates=("weight",))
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
    """Decays the rows `targets` of `weight`, and subtracts lr times what `_finalize` would give for `sources`."""


_select_momentum = selector("sinkhorn_momentum_update", _momentum_update)
_select_step = selector("sinkhorn_step", step)
_select_finalize = selector("sinkhorn_finalize", _finalize)


@torch.no_grad()
def sinkhorn_momentum_update(grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool = True) -> Tensor:
    """`nnkit.functional.sinkhorn_momentum_update` in one pass."""
    eager.check_sinkhorn_momentum_update(grad, momentum_buffer, beta1, nesterov)
    backend = _select_momentum(grad, momentum_buffer)
    if backend == "eager":
        return eager.sinkhorn_momentum_update(grad, momentum_buffer, beta1, nesterov)
    return _momentum_update(backend, grad, momentum_buffer, float(beta1), nesterov)


@torch.no_grad()
def sinkhorn_step(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`nnkit.functional.sinkhorn_step` in one read of the matrix."""
    eager.check_sinkhorn_step(matrix, row_scale, col_scale, eps)
    backend = _select_step(matrix, row_scale, col_scale)
    if backend == "eager":
        return eager.sinkhorn_step(matrix, row_scale, col_scale, eps)
    row_norm, col_sumsq, next_row_scale, _ = step(backend, matrix, row_scale, col_scale, float(eps), None)
    row_scale.copy_(next_row_scale)
    return row_norm, col_sumsq


@torch.no_grad()
def sinkhorn_finalize(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor | None = None
) -> Tensor:
    """`nnkit.functional.sinkhorn_finalize` in one pass."""
    eager.check_sinkhorn_finalize(matrix, row_scale, col_scale, eps, alpha, out)
    backend = _select_finalize(matrix, row_scale, col_scale, matrix if out is None else out)
    if backend == "eager":
        return eager.sinkhorn_finalize(matrix, row_scale, col_scale, eps, alpha, out)
    if out is None:
        out = floats(matrix, *matrix.shape)
    _finalize(backend, matrix, row_scale, col_scale, float(eps), float(alpha), out)
    return out
