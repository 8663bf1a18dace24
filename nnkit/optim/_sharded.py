"""What an optimizer needs for a parameter that may be a DTensor.

Its dense gradient is a DTensor too. torch cannot accumulate a sparse one, so a sparse gradient is a plain tensor of the
whole table's shape, in which each rank lists only rows that it holds.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nnkit._shards import first_row, is_distributed, laid_out_like, local_part, rows_like, split_dims, sum_over
from nnkit._torch import sparse_indices, sparse_values
from nnkit.functional.engram.lookup import sparse_tensor
from nnkit.modules._host_memory import can_pin, host_empty
from nnkit.ops.engram.sparse_rows import has_sparse_rows
from nnkit.ops.sinkhorn.update import RowShard


def check_layout(name: str, param: Any) -> None:
    if is_distributed(param) and not _is_by_rows(param):
        raise ValueError(f"{name}: expected a DTensor that is split by rows or replicated, got {param.placements}")


def row_shard(param: Any) -> RowShard | None:
    """None if this rank holds the whole table."""
    if not is_distributed(param) or not (dims := split_dims(param)):
        return None
    return RowShard(len(param), functools.partial(sum_over, mesh=param.device_mesh, dims=dims))


@torch.no_grad()
def settle_gradient(param: Any) -> None:
    """Lay the gradient out as the parameter is. DTensor's own operations may leave it a sum that is still owed."""
    if is_distributed(param) and is_distributed(param.grad) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)


def local_gradient(param: Any) -> Tensor:
    """The gradient of `local_part(param)`."""
    grad = param.grad
    if not (is_distributed(param) and grad.is_sparse):
        return local_part(grad)
    indices = sparse_indices(grad) - first_row(param)
    return sparse_tensor(indices, sparse_values(grad), local_part(param).shape, grad.is_coalesced())


def check_gradient(param: Any) -> None:
    """Check this rank's part of a DTensor's gradient. For a sparse one this waits for the device."""
    if is_distributed(grad := param.grad) and not grad.is_sparse:
        return
    if not is_distributed(grad) and not has_sparse_rows(grad):
        raise TypeError("grad: expected a DTensor or sparse rows for a DTensor, got a plain tensor")
    start, rows = first_row(param), len(local_part(param))
    if len(foreign := (ids := sparse_indices(grad))[(ids < start) | (ids >= start + rows)]):
        raise ValueError(f"grad: expected only this rank's {rows} rows from {start} on, got row {foreign[0]}")


def copy_for(param: Any, saved: Any, name: str) -> Tensor:
    """A copy of state that has an entry for each row or value, on the parameter's device and laid out as that is."""
    own = local_part(param)
    if not is_distributed(saved):
        local = _own_part(saved, param)
    elif is_distributed(param) and saved.placements == param.placements and saved.device_mesh == param.device_mesh:
        local = local_part(saved)
    else:
        raise ValueError(
            f"{name}: expected whole tensors or the parameter's layout, got {saved.placements} on {saved.device_mesh}. "
            "torch.distributed.checkpoint loads into another layout"
        )
    if can_pin(own) and local.shape == own.shape:
        return host_empty(local.shape, local.dtype).copy_(local)
    return rows_like(local.to(own.device, copy=True, memory_format=torch.contiguous_format), param)


def _own_part(whole: Tensor, param: Any) -> Tensor:
    if not is_distributed(param) or not split_dims(param):
        return whole
    if _is_by_rows(param):
        # It stays where it is, as the whole may not fit on the device.
        return whole.narrow(0, first_row(param), len(local_part(param)))
    return local_part(laid_out_like(whole, param))


def _is_by_rows(param: Any) -> bool:
    return all(each.is_replicate() or each.is_shard(0) for each in param.placements)
