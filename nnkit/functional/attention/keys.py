"""What the definitions share: checks of queries and keys, and reading rows by index."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit import _checks as check

# Kernels number the keys of a whole batch in 32 bits.
MAX_KEYS = 2**30


def check_queries_and_keys(q: Tensor, name: str, keys: Tensor) -> None:
    """Check q [..., T, H, D] and keys [..., S, D], where T and S may be 0."""
    check.tensor("q", q, (..., "heads", "head_dim"))
    if q.ndim < 3:
        raise ValueError(f"q: expected shape [..., tokens, heads, head_dim], got {list(q.shape)}")
    check.tensor(name, keys, (*q.shape[:-3], "keys?", q.shape[-1]), device=q.device)
    if math.prod(keys.shape[:-1]) > MAX_KEYS:
        raise ValueError(f"{name}: expected at most {MAX_KEYS} keys, got shape {list(keys.shape)}")


def check_indices(indices: Tensor, q: Tensor) -> None:
    check.tensor("indices", indices, (*q.shape[:-2], "listed?"), dtypes=check.INDICES, device=q.device)


def rows_at(rows: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """rows [..., S, D] at indices [..., T, K], and which of those are in range. The others give zeros."""
    *lead, length, width = rows.shape
    present = (indices >= 0) & (indices < length)
    firsts = torch.arange(math.prod(lead), device=rows.device).view(*lead, 1, 1) * length
    table = F.pad(rows.reshape(-1, width), (0, 0, 1, 0))
    at = (firsts + indices + 1).where(present, 0)
    # Each sums its gradient in a fixed order there. On the other's device, it may use atomics.
    return table[at] if table.is_cuda else F.embedding(at, table), present
