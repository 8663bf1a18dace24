"""A whole Sinkhorn-momentum step with a dense gradient, and the parts that the sparse step shares with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit.backend import select
from nnkit.functional.sinkhorn import listed_rows
from nnkit.functional.sinkhorn import update as eager
from nnkit.functional.sinkhorn.step import next_col_scale
from nnkit.functional.sinkhorn.update import Rule
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops.engram.lookup import leaves_host_tables
from nnkit.ops.sinkhorn.finalize import descend
from nnkit.ops.sinkhorn.step import step


class RowShard(NamedTuple):
    """Says that a weight is some of a table's `table_rows`. `total` sums a tensor over all who hold a part."""

    table_rows: int
    total: Callable[[Tensor], Tensor]


class GradNorms(NamedTuple):
    """A gradient's row norms, and their sum, which is finite if the gradient is."""

    rows: Tensor
    total: Tensor

    @classmethod
    def of(cls, grad: Tensor) -> "GradNorms":
        norms = eager.row_norms(grad)
        return cls(norms, norms.sum())

    def surely_live(self, table_rows: int, tau: float) -> Tensor:
        """A guess at a norm above the mask. The momentum is a mean of gradients, so it is seldom larger than they."""
        return self.total * (2 * tau / max(table_rows, 1))


@kernel(mutates=("direction", "buffer"))
def advance(
    direction: Tensor,
    grad: Tensor | None,
    grad_norm: Tensor,
    buffer: Tensor,
    finite: Tensor,
    sure: Tensor,
    beta: float,
    nesterov: bool,
    eps: float,
    ids: Tensor | None,
    row_decay: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Updates the momentum if `finite`, and fills `direction`. Without `grad`, that comes holding the gradient.

    Returns its row norms, the momentum's if `ids` lists the rows, and what `first_round` goes on from.
    """
    rows, width = direction.shape
    return floats(direction, rows), floats(direction, 0 if ids is None else rows), floats(direction, width)


@kernel()
def finish_first_round(
    direction: Tensor, row_norm: Tensor, least: Tensor, sure: Tensor, sure_sums: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return like(sure_sums), like(row_norm)


def select_update(*tensors: Tensor, on_host: bool = False) -> str:
    """The backend of a step on the first tensor's device. `on_host` says that it is a host table's."""
    return "eager" if on_host and leaves_host_tables(tensors[0].device) else select("sinkhorn_update", tensors)


def descend_rows(backend: str, *arguments: Any) -> None:
    """`descend`, on any backend."""
    if backend == "eager":
        listed_rows.descend(*arguments)
    else:
        descend(backend, *arguments)


def balance_rows(
    backend: str, matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, sources: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The columns' sums of squares and the next row scales, on any backend."""
    if backend == "eager":
        return listed_rows.step(matrix, row_scale, col_scale, eps, sources)
    return step(backend, matrix, row_scale, col_scale, eps, sources)[1:3]


def first_round(
    backend: str, direction: Tensor, row_norm: Tensor, least: Tensor, sure: Tensor, sure_sums: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`balance_rows` for the rows whose norm exceeds `least`. Triton has already summed those above `sure`."""
    if backend == "triton" and sure_sums is not None:
        return finish_first_round(backend, direction, row_norm, least, sure, sure_sums, eps)
    live, ones = (row_norm > least).to(row_norm.dtype), row_norm.new_ones(direction.shape[1])
    return balance_rows(backend, direction, live, ones, eps, None)


def pass_scratch(backend: str, weight: Tensor, rows: int, rule: Rule) -> int:
    """A bound on the bytes that the passes over `rows` rows of a weight take, besides their direction."""
    itemsize, width = compute_dtype(weight).itemsize, weight.shape[1]
    if backend != "eager":
        # A row of partial sums for each program or team, and the copy of a weight that is not contiguous.
        summing = min(rows, 4096) if backend == "triton" else rows
        partial_sums = 2 * itemsize * width * min(summing, max(2**23 // width, 512))
        return 8 * itemsize * rows + partial_sums + (0 if weight.is_contiguous() else weight.nbytes)
    # The rounding noise is hashed in int64.
    temporaries = 6 if rule.rounding_seed is None else 14
    return 8 * itemsize * rows + temporaries * itemsize * width * min(rows, listed_rows.piece_rows(weight))


def dense_scratch(backend: str, weight: Tensor, grad: Tensor, buffer: Tensor, rule: Rule) -> int:
    """A bound on the bytes that `dense_update` takes."""
    direction = weight.numel() * compute_dtype(grad, buffer).itemsize
    copies = sum(each.nbytes for each in (grad, buffer) if not each.is_contiguous() or each.data_ptr() % 32)
    return direction + copies + pass_scratch(backend, weight, len(weight), rule)


def dense_update(
    backend: str,
    weight: Tensor,
    grad: Tensor,
    buffer: Tensor,
    rule: Rule,
    norms: GradNorms,
    finite: Tensor,
    shard: RowShard | None = None,
    factor: Tensor | None = None,
) -> None:
    """One step in place, unless the bool scalar `finite` is False. Its gradient, with these `norms`, is factor·grad."""
    (rows, width), eps = weight.shape, float(rule.eps)
    table_rows, total = shard or RowShard(max(rows, 1), lambda sums: sums)
    beta, sure, sure_sums = float(rule.momentum), norms.surely_live(rows, rule.tau), None
    if backend == "eager":
        direction, row_norm = listed_rows.advance(grad, buffer, finite, factor, beta, rule.nesterov)
    else:
        direction = floats(grad, rows, width)
        if factor is not None:
            # In float32, where an unscaled float16 gradient does not vanish.
            grad = torch.mul(grad, factor.float().view(1, 1), out=direction)
        row_norm, _, sure_sums = advance(
            backend, direction, grad, norms.rows, buffer, finite, sure, beta, rule.nesterov, eps, None, None
        )

    least, col_scale = total(row_norm.sum()) * (rule.tau / table_rows), row_norm.new_ones(width)
    if rule.steps == 1:
        row_scale = (row_norm > least).to(row_norm.dtype)
    else:
        col_sumsq, row_scale = first_round(backend, direction, row_norm, least, sure, sure_sums, eps)
        col_scale = next_col_scale(col_scale, total(col_sumsq), eps)
    for _ in range(1, rule.steps // 2):
        if backend == "eager" or shard is not None:
            col_sumsq, row_scale = balance_rows(backend, direction, row_scale, col_scale, eps, None)
            col_scale = next_col_scale(col_scale, total(col_sumsq), eps)
        else:
            row_scale, col_scale = step(backend, direction, row_scale, col_scale, eps, None)[2:]

    # The kernel reads the rate from memory, so that a schedule neither recompiles nor freezes in a CUDA graph.
    rate = eager.rate_on(weight.device, rule.lr, compute_dtype(weight, direction)) * finite
    descent = (eps, float(rule.gamma) * math.sqrt(width), weight, rate, float(rule.weight_decay), rule.rounding_seed)
    descend_rows(backend, direction, row_scale, col_scale, *descent, None, None)


@op(eager.sinkhorn_update, eager.check_sinkhorn_update, any_dtype=("lr",))
@torch.no_grad()
def sinkhorn_update(backend: str, weight: Tensor, grad: Tensor, momentum_buffer: Tensor, *settings: Any) -> Tensor:
    """The float32 direction is its only table of scratch."""
    rule, norms = Rule(*settings), GradNorms.of(grad)
    rule = rule._replace(rounding_seed=eager.seed_or_checksum(rule.rounding_seed, weight, grad))
    finite = norms.total < math.inf
    dense_update(backend, weight, grad, momentum_buffer, rule, norms, finite)
    return finite
