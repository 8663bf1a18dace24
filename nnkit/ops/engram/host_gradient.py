"""A host table's gradient, which crosses the bus while backward goes on.

torch wants it on the CPU, and complete before anything sees it. So the lookup is two nodes. The GPU's only starts the
copy. The one that waits for it gets a CPU tensor, and autograd runs such a node on another thread than the GPU's.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.backend import candidate, select
from nnkit.functional.engram import lookup as eager


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """For work that the bus holds up."""
    # The priority gets its few programs a place between the waves of a long kernel.
    return torch.cuda.Stream(device, priority=-1)


class _Transit(list[tuple[torch.cuda.Event, Tensor, tuple[Tensor, Tensor]]]):
    """The copy under way: its end, the ids that it brings, and its sources, which nothing may reuse until then."""


def _stand_in(table: Tensor, count: int, sparse: bool, transit: _Transit) -> tuple[Any, ...]:
    """Has the shape of the rows that were looked up, and the table's device."""
    return table.new_empty(()).expand(count, table.shape[1]), len(table)


def _receive(grad: Tensor, sparse: bool, transit: _Transit, num_rows: int) -> Tensor:
    done, ids, _ = transit.pop()
    done.synchronize()
    return eager.list_rows(grad, ids, num_rows, copy_ids=False) if sparse else eager.sum_into_rows(grad, ids, num_rows)


def _host_lookup(stand_in: Tensor, rows: Tensor, fetched: list[Tensor], transit: _Transit) -> Tensor:
    return fetched[0]


def _send(grad: Tensor, rows: Tensor, transit: _Transit) -> Tensor:
    sources = (grad.reshape(-1, grad.shape[-1]).contiguous(), rows.reshape(-1).long().contiguous())
    stream = side_stream(grad.device)
    values, ids = (torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=True) for each in sources)
    stream.wait_stream(torch.cuda.current_stream(grad.device))
    with torch.cuda.stream(stream):
        for source, target in zip(sources, (values, ids), strict=True):
            target.copy_(source, non_blocking=True)
    transit.append((stream.record_event(), ids, sources))
    # Anomaly detection reads what each node returns.
    if torch.is_anomaly_enabled():
        stream.synchronize()
    return values


_on_cpu = differentiable(_stand_in, _receive, wrt=["table"], keeps=["num_rows"])
_on_gpu = differentiable(_host_lookup, _send, wrt=["stand_in"])


def with_host_gradient(rows: Tensor, table: Tensor, sparse: bool, found: Tensor) -> Tensor:
    """`found` [..., W], which was fetched for `rows` [..., 1], as a part of the autograd graph."""
    transit = _Transit()
    return _on_gpu(_on_cpu(table, rows.numel(), sparse, transit), rows, [found], transit)


def kernels_take(op: str, device: torch.device, tensors: list[Tensor], limit: str | None) -> bool:
    """Whether Triton's kernels on `device` run `op` on these host tensors. `limit` is a reason why they cannot."""
    if candidate(device.type) != "triton":
        return False
    return select(op, [tensors[0].new_empty(0, device=device), *tensors], limit) == "triton"
