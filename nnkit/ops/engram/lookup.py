"""engram_lookup in one pass, and the gradient of its table."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable, needs_grad
from nnkit._checks import checked_ids
from nnkit._torch import disable_compile
from nnkit.backend import candidate, select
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


@kernel(mutates=("out",))
def copy_rows(rows: Tensor, table: Tensor, out: Tensor) -> None:
    """Fills `out` with a host table's `rows`, which ascend."""


@kernel("lookup_backward")
def sum_into_rows(values: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    return values.new_empty(num_rows, values.shape[1])


@kernel("lookup_backward")
def sum_by_slot(values: Tensor, slots: Tensor, order: Tensor, count: int) -> Tensor:
    """Value `order[i]` goes to `slots[i]`, which ascend. Each of the `count` slots must get one."""
    return floats(values, count, values.shape[1])


def leaves_host_tables(device: torch.device) -> bool:
    """Whether the setting gives host tables to the definitions: TileLang's kernels cannot reach host memory."""
    return candidate(device.type) == "tilelang"


def row_backend(table: Tensor, on_host: bool = False) -> str:
    """The backend that reads and sums rows like these. `on_host` says that they are a host table's."""
    if on_host and leaves_host_tables(table.device):
        return "eager"
    return select("engram_lookup", [table], stream_limit(1, table.shape[-1]))


def _lookup(backend: str, rows: Tensor, table: Tensor, sparse: bool) -> tuple[Any, ...]:
    return lookup_forward(backend, rows, table, None), *table.shape


def _table_grad(backend: str, grad: Tensor, rows: Tensor, sparse: bool, num_rows: int, width: int) -> Tensor:
    ids, values = rows.reshape(-1), grad.reshape(-1, width)
    return eager.list_rows(values, ids, num_rows) if sparse else sum_into_rows(backend, values, ids, num_rows)


_tracked = differentiable(_lookup, _table_grad, wrt=["table"], keeps=["num_rows", "width"])


# torch.compile cannot trace a sparse tensor.
@disable_compile
def _sparse_lookup(backend: str, rows: Tensor, table: Tensor) -> Tensor:
    return _tracked(backend, rows, table, True)


def _limit(rows: Tensor, table: Tensor, *_: object) -> str | None:
    return stream_limit(1, table.shape[1]) if table.device == rows.device else "only CUDA devices read a host table"


@op(eager.engram_lookup, eager.check_engram_lookup, limit=_limit)
def engram_lookup(backend: str, rows: Tensor, table: Tensor, scales: Tensor | None, sparse: bool) -> Tensor:
    if scales is not None or not needs_grad(table):
        return lookup_forward(backend, rows, table, scales)
    return _sparse_lookup(backend, rows, table) if sparse else _tracked(backend, rows, table, False)


def host_lookup(rows: Tensor, table: Tensor, scales: Tensor | None, sparse: bool) -> Tensor:
    """`engram_lookup` in a host table. CUDA devices have `Fetch` for it."""
    return (eager.engram_lookup if leaves_host_tables(rows.device) else engram_lookup)(rows, table, scales, sparse)
