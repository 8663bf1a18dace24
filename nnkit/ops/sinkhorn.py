"""The Sinkhorn-momentum step and its primitives. None is differentiable, so none has a Function."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nnkit.functional import _listed_rows
from nnkit.functional import sinkhorn as eager
from nnkit.ops._kernel import floats, kernel, like, selector


@kernel("sinkhorn.momentum_update", mutates=("buffer",))
def _momentum_update(grad: Tensor, buffer: Tensor, beta: float, nesterov: bool) -> tuple[Tensor, Tensor]:
    """The direction and its row norms."""
    return floats(grad, *grad.shape), floats(grad, grad.shape[0])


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
select_update = selector("sinkhorn_update", _momentum_update, step, descend)


class RowShard(NamedTuple):
    """Says that a weight is some of a table's `table_rows`. `total` sums a tensor over all who hold a part."""

    table_rows: int
    total: Callable[[Tensor], Tensor]


def balance_rows(
    backend: str, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, sources: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The columns' sums of squares and the next row scales, on any backend."""
    if backend == "eager":
        return _listed_rows.step(matrix, row_scale, col_scale, eps, sources)
    return step(backend, matrix, row_scale, col_scale, eps, sources)[1:3]


@torch.no_grad()
def sinkhorn_momentum_update(grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool = True) -> Tensor:
    """`nnkit.functional.sinkhorn_momentum_update` in one pass."""
    eager.check_sinkhorn_momentum_update(grad, momentum_buffer, beta1, nesterov)
    backend = _select_momentum(grad, momentum_buffer)
    if backend == "eager":
        return eager.sinkhorn_momentum_update(grad, momentum_buffer, beta1, nesterov)
    return _momentum_update(backend, grad, momentum_buffer, float(beta1), nesterov)[0]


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


@torch.no_grad()
def sinkhorn_update(
    weight: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor,
    lr: float | Tensor,
    *,
    momentum: float = 0.95,
    nesterov: bool = True,
    steps: int = 11,
    tau: float = 1e-3,
    gamma: float = 0.18,
    eps: float = 1e-20,
    weight_decay: float = 0.0,
    rounding_seed: Tensor | None = None,
) -> None:
    """`nnkit.functional.sinkhorn_update`, with the float32 direction as its only table of scratch."""
    eager.check_update_settings(lr, momentum, nesterov, steps, tau, gamma, eps, weight_decay)
    eager.check_update_tensors(weight, grad, momentum_buffer, rounding_seed)
    backend = select_update(weight, grad, momentum_buffer)
    if backend == "eager":
        return eager.sinkhorn_update(
            weight,
            grad,
            momentum_buffer,
            lr,
            momentum=momentum,
            nesterov=nesterov,
            steps=steps,
            tau=tau,
            gamma=gamma,
            eps=eps,
            weight_decay=weight_decay,
            rounding_seed=rounding_seed,
        )

    eager.check_gradient_values(grad)
    # The kernel reads the rate from memory, so that a schedule neither recompiles nor freezes in a CUDA graph.
    rate = eager.rate_on(weight.device, lr, torch.float32)
    direction, row_norm = _momentum_update(backend, grad, momentum_buffer, float(momentum), nesterov)
    row_scale, col_scale = eager.initial_row_scale(row_norm, tau), direction.new_ones(weight.shape[1])
    for _ in range(steps // 2):
        row_scale, col_scale = step(backend, direction, row_scale, col_scale, float(eps), None)[2:]
    alpha = gamma * math.sqrt(weight.shape[1])
    rule = (float(eps), alpha, weight, rate, float(weight_decay), rounding_seed)
    descend(backend, direction, row_scale, col_scale, *rule, None, None)


@torch.no_grad()
def shard_update(
    weight: Tensor,
    grad: Tensor,
    buffer: Tensor,
    *,
    lr: float | Tensor,
    momentum: float,
    nesterov: bool,
    steps: int,
    tau: float,
    gamma: float,
    eps: float,
    weight_decay: float,
    rounding_seed: Tensor | None,
    shard: RowShard,
) -> None:
    """`sinkhorn_update` on some rows of a table, for arguments that have been checked."""
    backend, (rows, width), eps = select_update(weight, grad, buffer), weight.shape, float(eps)
    if backend == "eager":
        direction = eager.sinkhorn_momentum_update(grad, buffer, momentum, nesterov)
        row_norm = torch.linalg.vector_norm(direction, dim=1)
    else:
        direction, row_norm = _momentum_update(backend, grad, buffer, float(momentum), nesterov)
    norm_sum = shard.total(row_norm.sum())
    eager.require_finite(norm_sum)
    row_scale, col_scale = (row_norm > tau * norm_sum / shard.table_rows).to(row_norm.dtype), direction.new_ones(width)
    for _ in range(steps // 2):
        col_sumsq, row_scale = balance_rows(backend, direction, row_scale, col_scale, eps, None)
        col_scale = eager.next_col_scale(col_scale, shard.total(col_sumsq), eps)
    rate = eager.rate_on(weight.device, lr, direction.dtype)
    rule = (eps, gamma * math.sqrt(width), weight, rate, float(weight_decay), rounding_seed, None)
    if backend == "eager":
        _listed_rows.descend(direction, row_scale, col_scale, *rule, torch.arange(rows, device=weight.device))
    else:
        descend(backend, direction, row_scale, col_scale, *rule, None)
