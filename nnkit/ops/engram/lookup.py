"""engram_lookup in one pass, and the gradient of its table."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable, needs_grad
from nnkit._checks import checked_ids
from nnkit._torch import disable_compile
from nnkit.backend import select
from nnkit.functional.engram import lookup as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel
from nnkit.ops._limits import stream_limit


def _check_ids(rows: Tensor, table: Tensor, scales: Tensor | None) -> None:
    checked_ids("rows", rows, table.shape[0])


@kernel(asserts=_check_ids)
def lookup_forward(rows: Tensor, table: Tensor, scales: Tensor | None) -> Tensor:
    dtype = table.dtype if scales is None else torch.bfloat16
    return rows.new_empty((*rows.shape[:-1], rows.shape[-1] * table.shape[1]), dtype=dtype)


@kernel("lookup_backward")
def sum_into_rows(values: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    return values.new_empty(num_rows, values.shape[1])


@kernel("lookup_backward")
def sum_by_slot(values: Tensor, slots: Tensor, order: Tensor, count: int) -> Tensor:
    """Value `order[i]` goes to `slots[i]`, which ascend. Each of the `count` slots must get one."""
    return floats(values, count, values.shape[1])


def row_backend(table: Tensor) -> str:
    """The backend that reads and sums rows like these."""
    return select("engram_lookup", [table], stream_limit(1, table.shape[-1]))


def _lookup(backend: str, rows: Tensor, table: Tensor, sparse: bool, fetched: list[Tensor]) -> tuple[Any, ...]:
    return fetched[0] if fetched else lookup_forward(backend, rows, table, None), *table.shape, table.device


def _table_grad(
    backend: str, grad: Tensor, rows: Tensor, sparse: bool, num_rows: int, width: int, device: torch.device
) -> Tensor:
    ids, values = rows.reshape(-1), grad.reshape(-1, width)
    if values.device != device:
        # Into pinned memory, which takes a copy many times as fast.
        values = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True).copy_(values)
    if sparse:
        return eager.list_rows(values, ids, num_rows)
    if device != ids.device:
        return eager.sum_into_rows(values, ids.to(device, torch.int64), num_rows)
    return sum_into_rows(backend, values, ids, num_rows)


_tracked = differentiable(_lookup, _table_grad, wrt=["table"], keeps=["num_rows", "width", "device"])


# torch.compile can trace neither a sparse tensor nor a side stream's result.
@disable_compile
def with_gradient(backend: str, rows: Tensor, table: Tensor, sparse: bool, found: Tensor | None) -> Tensor:
    """The lookup as a node of the autograd graph. `found` is its result, if that has been fetched already."""
    return _tracked(backend, rows, table, sparse, [] if found is None else [found])


def _limit(rows: Tensor, table: Tensor, *_: object) -> str | None:
    return stream_limit(1, table.shape[1]) if table.device == rows.device else "only CUDA devices read a host table"


@op(eager.engram_lookup, eager.check_engram_lookup, limit=_limit)
def engram_lookup(backend: str, rows: Tensor, table: Tensor, scales: Tensor | None, sparse: bool) -> Tensor:
    if scales is not None or not needs_grad(table):
        return lookup_forward(backend, rows, table, scales)
    return with_gradient(backend, rows, table, True, None) if sparse else _tracked(backend, rows, table, False, [])
