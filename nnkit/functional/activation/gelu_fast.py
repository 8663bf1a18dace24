"""GELU by its tanh approximation."""

from torch import Tensor
from torch.nn import functional as F

from nnkit import _checks as check
from nnkit._precision import compute_dtype


def check_gelu_fast(x: Tensor) -> None:
    check.tensor("x", x, (...,))


def gelu_fast(x: Tensor) -> Tensor:
    """½x·(1 + tanh(√(2/π)·(x + 0.044715·x³))), for x of any shape."""
    check_gelu_fast(x)
    return F.gelu(x.to(compute_dtype(x)), approximate="tanh").to(x.dtype)
