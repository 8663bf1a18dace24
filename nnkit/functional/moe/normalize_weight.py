"""Routing weights that sum to 1."""

from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype


def check_normalize_weight(weights: Tensor) -> None:
    check.tensor("weights", weights, (..., "top_k"))


def normalize_weight(weights: Tensor) -> Tensor:
    """weights [..., k] divided by their sum + 1e-20, in their dtype."""
    check_normalize_weight(weights)
    wide = weights.to(compute_dtype(weights))
    return (wide / (wide.sum(-1, keepdim=True) + 1e-20)).to(weights.dtype)
