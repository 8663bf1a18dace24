"""Sparse gradients that list whole rows, as those of Engram and `nn.Embedding` do."""

import numpy as np
import torch
from torch import Tensor

from nnkit._checks import checked_ids
from nnkit._precision import compute_dtype
from nnkit._torch import sparse_count, sparse_indices, sparse_values
from nnkit.functional.engram import lookup as eager
from nnkit.functional.engram.hash import MAX_ROWS
from nnkit.ops.engram.lookup import sum_by_slot


def has_sparse_rows(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1 and grad.ndim == 2


def check_sparse_rows(grad: Tensor) -> None:
    """torch builds sparse tensors without looking at their indices."""
    if sparse_count(grad) > MAX_ROWS:
        raise ValueError(f"grad: expected at most 2³¹ listed rows, got {sparse_count(grad)}")
    ids = sparse_indices(grad)
    # NumPy looks in one pass and wakes no threads, which would spin beside the one that launches kernels.
    if not ids.is_cpu or ids.numpy().view(np.uint64).max(initial=0) >= len(grad):
        checked_ids("grad", ids, len(grad))


def merge_rows(backend: str, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ids, ascending, and a new tensor of each one's unrounded sum. This waits for the device."""
    ids, values = sparse_indices(grad)[0], sparse_values(grad)
    if grad.is_coalesced():
        return ids, values.to(compute_dtype(values), memory_format=torch.contiguous_format, copy=True)
    return merge_listed(backend, ids, values, len(grad))


def merge_listed(backend: str, ids: Tensor, values: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """`merge_rows` of the gradient that has `values` at `ids`."""
    if backend == "eager":
        ids, slots = ids.unique(return_inverse=True)
        return ids, eager.sum_by_slot(values, slots, len(ids))
    ids, order = (ids.int() if num_rows <= MAX_ROWS else ids).sort(stable=True)
    ids, slots = ids.unique_consecutive(return_inverse=True)
    sums = sum_by_slot(backend, values, slots, order, len(ids))
    return ids.long(), sums
