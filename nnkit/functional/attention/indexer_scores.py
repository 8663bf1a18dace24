"""The indexer's scores of the keys that it chose, through which it learns."""

import math

from einops import einsum
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import as_operands, compute_dtype, no_autocast
from nnkit.functional.attention.keys import check_indices, check_queries_and_keys, rows_at


def check_indexer_scores(q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor) -> None:
    check_queries_and_keys(q, "keys", keys)
    check.tensor("weights", weights, q.shape[:-1], device=q.device)
    check_indices(indices, q)


def indexer_scores(q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """Σ over heads of weight·ReLU(q·key)/√(h·d), as [..., T, K] in at least float32, with 0 for no key."""
    check_indexer_scores(q, keys, weights, indices)
    keys, q = as_operands("keys", keys, q)
    dtype = compute_dtype(q)
    with no_autocast(q.device):
        products = einsum(q.to(dtype), rows_at(keys.to(dtype), indices)[0], "... h d, ... k d -> ... h k")
    return (products.relu() * weights.to(dtype).unsqueeze(-1)).sum(-2) / math.sqrt(q.shape[-2] * q.shape[-1])
