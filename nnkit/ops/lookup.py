"""Engram's lookup, and the gradient of its table."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import lookup as eager
from nnkit.functional._values import checked_ids
from nnkit.ops._kernel import first_order, floats, kernel, needs_grad, selector
from nnkit.ops._limits import stream_limit


def _check_ids(rows: Tensor, table: Tensor, scales: Tensor | None) -> None:
    checked_ids("rows", rows, table.shape[0])


@kernel("engram.lookup", asserts=_check_ids)
def lookup(rows: Tensor, table: Tensor, scales: Tensor | None) -> Tensor:
    dtype = table.dtype if scales is None else torch.bfloat16
    return rows.new_empty(*rows.shape[:-1], rows.shape[-1] * table.shape[1], dtype=dtype)


@kernel("engram.sum_rows")
def _sum_into_rows(values: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    return values.new_empty(num_rows, values.shape[1])


@kernel("engram.sum_rows")
def sum_by_slot(values: Tensor, slots: Tensor, order: Tensor, count: int) -> Tensor:
    """Value `order[i]` goes to `slots[i]`, which ascend. Each of the `count` slots must get one."""
    return floats(values, count, values.shape[1])


select_lookup = selector("engram_lookup", lookup, _sum_into_rows)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, rows: Tensor, table: Tensor, sparse: bool, found: list[Tensor]) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.backend, ctx.sparse, ctx.shape, ctx.device = backend, sparse, table.shape, table.device
        return found[0] if found else lookup(backend, rows, table, None)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, None, None]:
        ids, values = ctx.saved_tensors[0].reshape(-1), grad.reshape(-1, ctx.shape[1])
        if values.device != ctx.device:
            # Into pinned memory, which takes a copy many times as fast.
            values = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True).copy_(values)
        if ctx.sparse:
            total = eager.list_rows(values, ids, ctx.shape[0])
        elif ctx.device != ids.device:
            total = eager.sum_into_rows(values, ids.to(ctx.device, torch.int64), ctx.shape[0])
        else:
            total = _sum_into_rows(ctx.backend, values, ids, ctx.shape[0])
        return None, None, total, None, None


# torch.compile can trace neither a sparse tensor nor a side stream's result.
@torch._disable_dynamo
def with_gradient(backend: str, rows: Tensor, table: Tensor, sparse: bool, found: Tensor | None) -> Tensor:
    """The lookup as a node of the autograd graph. `found` is its result, if that has been fetched already."""
    return _Lookup.apply(backend, rows, table, sparse, [] if found is None else [found])


def engram_lookup(rows: Tensor, table: Tensor, scales: Tensor | None = None, sparse: bool = False) -> Tensor:
    """The definition of that name, in one pass."""
    eager.check_engram_lookup(rows, table, scales, sparse)
    limit = stream_limit(1, table.shape[1]) if table.device == rows.device else "only CUDA devices read a host table"
    backend = select_lookup(rows, table, limit=limit)
    if backend == "eager":
        return eager.engram_lookup(rows, table, scales, sparse)
    if scales is not None or not needs_grad(table):
        return lookup(backend, rows, table.detach(), scales)
    return with_gradient(backend, rows, table, True, None) if sparse else _Lookup.apply(backend, rows, table, False, [])
