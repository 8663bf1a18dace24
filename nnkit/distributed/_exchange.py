"""Moving rows among ranks and within one, differentiably and in a fixed order.

Every rank builds the same graph from these, even with no rows, so that backward's collectives pair up.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nnkit._autograd import differentiable, first_order
from nnkit.functional.engram import lookup as eager
from nnkit.ops.engram.lookup import row_backend, sum_into_rows


class Route(NamedTuple):
    """How many rows go to each rank of a group, and how many come from each."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    def back(self) -> "Route":
        return Route(self.group, self.received, self.sent)

    def carry(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty(sum(self.received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), self.received, self.sent, group=self.group)
        return arrived


def swap_notes(notes: Tensor, group: dist.ProcessGroup) -> tuple[list[list[int]], list[list[int]]]:
    """Give rank r the integers notes[:, r]. Returns those sent and those received, and waits for the device."""
    sent = notes.T.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    both = torch.stack([sent.T, received.T]).tolist()
    return both[0], both[1]


class _Exchange(torch.autograd.Function):
    """Always a node, so that forward mode raises here. A bare collective would drop the tangents."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return route.carry(rows)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.back().carry(grad), None


def exchange(rows: Tensor, route: Route) -> Tensor:
    """`route.carry`, whose gradient returns the way that it came."""
    return _Exchange.apply(rows, route)


def summed(backend: str, rows: Tensor, ids: Tensor, count: int) -> Tensor:
    """[count, width]: the sum of the rows that `ids` sends to each place, formed in float32."""
    if not len(rows):
        return rows.new_zeros(count, rows.shape[1])
    return eager.sum_into_rows(rows, ids, count) if backend == "eager" else sum_into_rows(backend, rows, ids, count)


def _take_rows(rows: Tensor, ids: Tensor) -> tuple[Tensor, str, int]:
    """`rows[ids]`. torch's own backward for that adds with atomics, in the rows' dtype."""
    return rows.index_select(0, ids), row_backend(rows), len(rows)


def _take_rows_backward(backend: str, grad: Tensor, ids: Tensor, count: int) -> Tensor:
    return summed(backend, grad, ids, count)


def _sum_rows(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    """The transpose of `take_rows`."""
    return summed(row_backend(rows), rows, ids, count)


def _sum_rows_backward(grad: Tensor, ids: Tensor) -> Tensor:
    return grad.index_select(0, ids)


take_rows = differentiable(_take_rows, _take_rows_backward, wrt=["rows"], keeps=["backend", "count"])
sum_rows = differentiable(_sum_rows, _sum_rows_backward, wrt=["rows"])
