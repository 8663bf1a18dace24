"""Gradient clipping that takes sparse and sharded gradients too."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from nnkit._precision import compute_dtype
from nnkit._shards import is_distributed, local_part
from nnkit._torch import foreach_norm, sparse_count
from nnkit.functional.engram.lookup import sparse_tensor
from nnkit.modules._host_memory import can_pin
from nnkit.ops.engram.lookup import row_backend
from nnkit.ops.engram.sparse_rows import check_sparse_rows, has_sparse_rows, merge_rows
from nnkit.optim._host_tables import sent_to, staging_device
from nnkit.optim._sharded import settle_gradient
from nnkit.optim._teams import joint_norm, mesh_teams


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for dense and sparse COO gradients together, on any mix of devices.

    It scales them in place so that their joint norm is at most `max_norm`, and returns the norm before.
    A sparse gradient counts as its dense form would, and is left coalesced.

    A DTensor counts whole, so every rank of its mesh must call this. Any other tensor is taken to be the same on all
    of them. If there is a DTensor, the norm is a replicated DTensor too.
    """
    max_norm, norm_type = _number("max_norm", max_norm), _number("norm_type", norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm: expected at least 0, got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"norm_type: expected a positive order, got {norm_type}")

    # A tied parameter may be listed twice.
    listed = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    params: list[Any] = [param for param in listed if param.grad is not None]
    for param in params:
        settle_gradient(param)
    dense = {param: local_part(param.grad) for param in params if not param.grad.is_sparse}
    merged = {param: _merged(param) for param in params if param.grad.is_sparse and sparse_count(param.grad)}
    values = dense | {param: sums for param, (_, sums) in merged.items()}

    total = joint_norm(mesh_teams(params), values, norm_type, functools.partial(utils.get_total_norm, foreach=foreach))
    if error_if_nonfinite:
        # torch words the error.
        utils.get_total_norm(total, norm_type, error_if_nonfinite=True)

    utils.clip_grads_with_norm_([param for param in dense if not is_distributed(param)], max_norm, total, foreach)
    shards = [value for param, value in dense.items() if is_distributed(param)]
    if shards or merged:
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for value in shards:
            value.mul_(factor.to(value.device))
        for param, (indices, sums) in merged.items():
            sums *= factor.to(sums.device)
            param.grad.copy_(sparse_tensor(indices, sums.to(param.grad.dtype), param.shape, coalesced=True))
    if not any(map(is_distributed, params)):
        return total.cpu() if all(param.is_cpu for param in params) else total
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(total, next(filter(is_distributed, params)).device_mesh)


def norm_in_float32(tensors: list[Tensor], order: float) -> Tensor:
    """Their joint norm, on an accelerator if any is. torch's has their dtype, in which it may overflow."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    device = next((device for device, _ in alike if device.type != "cpu"), torch.device("cpu"))
    norms = [torch.stack(foreach_norm(each, order, compute_dtype(each[0]))).to(device) for each in alike.values()]
    return torch.linalg.vector_norm(torch.cat(norms), order) if norms else torch.zeros((), device=device)


def _number(name: str, value: float | str | Tensor) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name}: expected a number, got {value!r}") from None


def _merged(param: Any) -> tuple[Tensor, Tensor]:
    """The gradient's distinct indices, and a new tensor of their values. A host table's are on its GPU."""
    if not has_sparse_rows(grad := param.grad):
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True).coalesce()
        return grad.indices(), grad.values()
    check_sparse_rows(grad)
    if (device := staging_device("engram_lookup", param)) is not None:
        grad = sent_to(device, grad)
    ids, sums = merge_rows(row_backend(grad, on_host=can_pin(param)), grad)
    return ids.unsqueeze(0), sums
