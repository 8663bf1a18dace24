"""`sinkhorn_update` for a sparse gradient: the same step, without reading the rows that stay still.

A row with no gradient only has its momentum multiplied by β. A step has three kinds of row: touched ones have a
gradient, coasting ones still move on their momentum, and the rest are under the mask. The decay that a row is owed
since it was last touched is kept beside it, as is its norm, which says whether it is live.

The step runs on the device of those two vectors. A host table's weight and momentum lie apart from them, in pinned
memory, where the kernels update each row that moves in place.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit.functional.sinkhorn import listed_rows as eager
from nnkit.functional.sinkhorn.step import next_col_scale
from nnkit.functional.sinkhorn.update import Rule, rate_on
from nnkit.ops.sinkhorn.coasting import SCAN, Coasting, marked_rows
from nnkit.ops.sinkhorn.update import (
    GradNorms,
    RowShard,
    advance,
    balance_rows,
    descend_rows,
    first_round,
    pass_scratch,
)

# Far more than a sum of norms is rounded by.
_SUM_MARGIN = 1e-3


class LazyMomentum(NamedTuple):
    """The momentum is `buffer`·`row_decay`[:, None], and `row_norm` holds its rows' norms."""

    buffer: Tensor
    row_decay: Tensor
    row_norm: Tensor

    @classmethod
    def of(cls, buffer: Tensor, weight: Tensor, is_zero: bool) -> "LazyMomentum":
        row_norm = buffer.new_zeros(len(buffer), dtype=compute_dtype(buffer, weight))
        rows = max(SCAN // buffer.shape[1], 1)
        for piece, norms in () if is_zero else zip(buffer.split(rows), row_norm.split(rows), strict=True):
            torch.linalg.vector_norm(piece, dim=1, dtype=norms.dtype, out=norms)
        # An empty row's factor starts at 0, or it would end as a denormal, on which a CPU is slow.
        return cls(buffer, row_norm.sign(), row_norm)


class StepRows(NamedTuple):
    """The rows that a step may move: the `touched` ones with their summed gradient, and the `coasting` others."""

    touched: Tensor
    grad: Tensor
    norms: GradNorms
    coasting: Coasting

    @classmethod
    def of(
        cls, backend: str, touched: Tensor, sums: Tensor, state: LazyMomentum, share: float, is_staged: bool
    ) -> "StepRows":
        """The mask's bound is `share` of the sum of all rows' norms. This changes nothing, and waits for the device."""
        row_norm = state.row_norm
        # The bound depends on the clipping, but the rows without a gradient already give one from below.
        untouched = row_norm.sum() * (1 - _SUM_MARGIN) - row_norm[touched].sum()
        may_coast = (row_norm > (untouched * share).clamp(min=_lost(row_norm))).index_fill_(0, touched, False)
        coasting = Coasting(backend, state.buffer, may_coast, is_staged)
        return cls(touched, sums.to(row_norm.dtype), GradNorms.of(sums), coasting)


def _lost(row_norm: Tensor) -> float:
    """The dense step loses a row of this norm, whatever tau is, because its squares underflow."""
    limits = torch.finfo(row_norm.dtype)
    return math.sqrt(limits.tiny) * math.sqrt(limits.eps)


def sparse_scratch(backend: str, weight: Tensor, listed: StepRows, state: LazyMomentum, rule: Rule) -> int:
    """A bound on the bytes that `sparse_update` takes."""
    rows = len(listed.touched) + listed.coasting.most_at_once
    still, mask = (min(len(weight), SCAN), len(weight)) if rule.weight_decay else (0, 0)
    copies = 0 if state.buffer.is_contiguous() else state.buffer.nbytes
    return copies + mask + pass_scratch(backend, weight, rows + still, rule)


def sparse_update(
    backend: str,
    weight: Tensor,
    listed: StepRows,
    state: LazyMomentum,
    rule: Rule,
    finite: Tensor,
    shard: RowShard | None,
) -> None:
    """One step in place, unless the bool scalar `finite` is False. It overwrites `listed`."""
    (rows, width), eps = weight.shape, float(rule.eps)
    if backend == "eager" and not finite:
        return
    (buffer, row_decay, row_norm), (touched, direction, norms, coasting) = state, listed
    table_rows, total = shard or RowShard(max(rows, 1), lambda sums: sums)
    beta, sure, sure_sums = float(rule.momentum), norms.surely_live(rows, rule.tau), None

    # The kernels go ahead without the host's knowing `finite`.
    decay = beta if backend == "eager" else torch.full_like(sure, beta).where(finite, 1.0)
    row_decay.mul_(decay)
    if backend == "eager":
        direction_norm, momentum_norm = eager.advance_rows(direction, touched, buffer, row_decay, beta, rule.nesterov)
    else:
        direction_norm, momentum_norm, sure_sums = advance(
            backend, direction, None, norms.rows, buffer, finite, sure, beta, rule.nesterov, eps, touched, row_decay
        )
    touched_norm = row_norm.mul_(decay)[touched]
    row_norm.index_fill_(0, touched, 0)

    # Without a gradient, a row's direction is this multiple of its momentum.
    ahead = beta if rule.nesterov else 1.0
    least = total(direction_norm.sum() + ahead * row_norm.sum()) * (rule.tau / table_rows)
    if rule.steps == 1:
        touched_scale = (direction_norm > least).to(row_decay.dtype)
    else:
        col_sumsq, touched_scale = first_round(backend, direction, direction_norm, least, sure, sure_sums, eps)
    col_scale, least_coasting = row_decay.new_ones(width), (least / ahead).clamp(min=_lost(row_norm))
    coasting.begin(lambda ids: row_decay[ids].mul_(ahead).mul_(row_norm[ids] > least_coasting))
    for done in range(rule.steps // 2):
        if done:
            col_sumsq, touched_scale = balance_rows(backend, direction, touched_scale, col_scale, eps, None)
        coasting.balance(col_scale, eps, col_sumsq)
        col_scale = next_col_scale(col_scale, total(col_sumsq), eps)

    rate, alpha = rate_on(row_decay.device, rule.lr, row_decay.dtype) * finite, rule.gamma * math.sqrt(width)
    descent = (col_scale, eps, alpha, weight, rate, float(rule.weight_decay), rule.rounding_seed)
    descend_rows(backend, direction, touched_scale, *descent, None, touched)
    coasting.descend(*descent)
    row_decay.index_copy_(0, touched, row_decay[touched].masked_fill_(finite, 1))
    row_norm.index_copy_(0, touched, momentum_norm.where(finite, touched_norm))
    if rule.weight_decay:
        is_still = row_decay.new_ones(rows, dtype=torch.bool)
        for moved in (touched, *(piece.ids for piece in coasting.pieces)):
            is_still.index_fill_(0, moved.to(is_still.device), False)
        for still in marked_rows(is_still):
            descend_rows(backend, buffer, row_decay.new_zeros(len(still)), *descent, still, still)
