"""Gradient clipping that takes sparse gradients too."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import utils

from nnkit.functional.lookup import sparse_tensor
from nnkit.ops.lookup import select_lookup
from nnkit.ops.sparse_rows import check_sparse_rows, has_sparse_rows, merge_rows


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
    """
    max_norm, norm_type = _number("max_norm", max_norm), _number("norm_type", norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm: expected at least 0, got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"norm_type: expected a positive order, got {norm_type}")

    # A tied parameter may be listed twice.
    listed = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    grads = {param: param.grad for param in listed if param.grad is not None}
    dense = {param: grad for param, grad in grads.items() if not grad.is_sparse}
    merged = [(grad, *_merged(grad)) for grad in grads.values() if grad.is_sparse and grad._nnz()]
    values = [*dense.values(), *(sums for _, _, sums in merged)]
    total = utils.get_total_norm(values, norm_type, error_if_nonfinite, foreach)

    utils.clip_grads_with_norm_(dense, max_norm, total, foreach)
    for grad, indices, sums in merged:
        sums *= (max_norm / (total + 1e-6)).clamp(max=1.0).to(sums.device)
        grad.copy_(sparse_tensor(indices, sums.to(grad.dtype), grad.shape, coalesced=True))
    return total


def _number(name: str, value: float | str | Tensor) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name}: expected a number, got {value!r}") from None


def _merged(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Distinct indices, and a new tensor of their values."""
    if not has_sparse_rows(grad):
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True).coalesce()
        return grad.indices(), grad.values()
    check_sparse_rows(grad)
    ids, sums = merge_rows(select_lookup(grad), grad)
    return ids.unsqueeze(0), sums
