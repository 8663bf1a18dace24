"""`sinkhorn_update` for a sparse gradient: the same step, without reading the rows that stay still.

A row with no gradient only has its momentum multiplied by β. A step has three kinds of row: touched ones have a
gradient, coasting ones still move on their momentum, and the rest are under the mask. Those are left alone: the
decay that they are owed is kept beside them, as is their norm, which says when they are live again.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnkit.functional import _listed_rows as eager
from nnkit.functional._precision import compute_dtype
from nnkit.functional.sinkhorn import next_col_scale, rate_on, require_finite
from nnkit.ops._kernel import floats, kernel
from nnkit.ops.sinkhorn import RowShard, balance_rows, descend, select_update
from nnkit.ops.sparse_rows import merge_rows

# Whole-table scans go piece by piece, so that their scratch does not grow with the table.
_SCAN = 2**24


class LazyMomentum(NamedTuple):
    """The momentum is `buffer`·`row_decay`[:, None], and `row_norm` holds its rows' norms."""

    buffer: Tensor
    row_decay: Tensor
    row_norm: Tensor

    @classmethod
    def of(cls, buffer: Tensor, weight: Tensor, is_zero: bool) -> "LazyMomentum":
        row_norm = buffer.new_zeros(len(buffer), dtype=compute_dtype(buffer, weight))
        rows = max(_SCAN // buffer.shape[1], 1)
        for piece, norms in () if is_zero else zip(buffer.split(rows), row_norm.split(rows), strict=True):
            torch.linalg.vector_norm(piece, dim=1, dtype=norms.dtype, out=norms)
        # An empty row's factor starts at 0, or it would end as a denormal, on which a CPU is slow.
        return cls(buffer, row_norm.sign(), row_norm)

    def shift_decay(self) -> None:
        """Move the decay's powers of two into the buffer, which is exact and so changes no later step.

        The buffer alone is then the momentum of every live row, and at least half that of the others.
        """
        for piece, decay in zip(self.buffer.split(_SCAN), self.row_decay.split(_SCAN), strict=True):
            rest = 2 * decay.frexp().mantissa
            piece.mul_((decay / rest).nan_to_num_(0).unsqueeze(1))
            decay.copy_(rest)


@kernel("sinkhorn.momentum_update", mutates=("grad", "buffer"))
def _refresh_rows(
    grad: Tensor, ids: Tensor, buffer: Tensor, row_decay: Tensor, beta: float, nesterov: bool
) -> tuple[Tensor, Tensor]:
    return floats(grad, grad.shape[0]), floats(grad, grad.shape[0])


@kernel("sinkhorn.settle", mutates=("buffer",))
def _settle_rows(buffer: Tensor, ids: Tensor, row_decay: Tensor) -> None:
    """Multiplies the rows `ids` by their decay."""


def select_sparse_update(*tensors: Tensor) -> str:
    return select_update(*tensors, triton_only="sparse gradients")


def _rows_above(row_norm: Tensor, least: Tensor) -> Tensor:
    starts = range(0, max(len(row_norm), 1), _SCAN)
    return torch.cat([(row_norm[start : start + _SCAN] > least).nonzero()[:, 0] + start for start in starts])


@torch.no_grad()
def sparse_update(
    weight: Tensor,
    grad: Tensor,
    state: LazyMomentum,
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
    shard: RowShard | None = None,
) -> None:
    """One step in place, for arguments that have been checked. This waits for the device."""
    backend, (rows, width), eps = select_sparse_update(weight, *state), weight.shape, float(eps)
    refresh = eager.refresh_rows if backend == "eager" else functools.partial(_refresh_rows, backend)
    apply = eager.descend if backend == "eager" else functools.partial(descend, backend)
    settle = eager.settle_rows if backend == "eager" else functools.partial(_settle_rows, backend)
    buffer, row_decay, row_norm = state
    table_rows, total = shard or RowShard(rows, lambda sums: sums)

    touched, direction = merge_rows(backend, grad)
    direction = direction.to(row_decay.dtype)
    row_decay.mul_(momentum)
    row_norm.mul_(momentum).index_fill_(0, touched, 0)
    direction_norm, momentum_norm = refresh(direction, touched, buffer, row_decay, float(momentum), nesterov)

    # Without a gradient, a row's direction is this multiple of its momentum.
    ahead = momentum if nesterov else 1.0
    norm_sum = total(direction_norm.sum() + ahead * row_norm.sum())
    require_finite(norm_sum)
    least = tau * norm_sum / table_rows
    touched_scale = (direction_norm > least).to(row_decay.dtype)
    # The dense step loses a row once its squares underflow, whatever tau is.
    limits = torch.finfo(row_norm.dtype)
    coasting = _rows_above(row_norm, (least / ahead).clamp(min=math.sqrt(limits.tiny) * math.sqrt(limits.eps)))
    coasting_scale = row_decay[coasting].mul_(ahead)
    row_decay.index_fill_(0, touched, 1)
    row_norm.index_copy_(0, touched, momentum_norm)

    col_scale = row_decay.new_ones(width)
    for _ in range(steps // 2):
        col_sumsq, touched_scale = balance_rows(backend, direction, touched_scale, col_scale, eps, None)
        if len(coasting):
            more, coasting_scale = balance_rows(backend, buffer, coasting_scale, col_scale, eps, coasting)
            col_sumsq += more
        col_scale = next_col_scale(col_scale, total(col_sumsq), eps)

    rate = rate_on(weight.device, lr, row_decay.dtype)
    rule = (col_scale, eps, gamma * math.sqrt(width), weight, rate, float(weight_decay), rounding_seed)
    apply(direction, touched_scale, *rule, None, touched)
    apply(buffer, coasting_scale, *rule, coasting, coasting)
    settle(buffer, coasting, row_decay)
    row_decay.index_fill_(0, coasting, 1)
    if weight_decay:
        still = torch.ones(rows, dtype=torch.bool, device=weight.device).index_fill_(0, touched, False)
        still = still.index_fill_(0, coasting, False).nonzero()[:, 0]
        apply(buffer, row_decay.new_zeros(len(still)), *rule, still, still)
