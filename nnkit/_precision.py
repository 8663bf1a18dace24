"""The precision that definitions compute in."""

import contextlib

import torch
from torch import Tensor

from nnkit._rehearsal import is_rehearsing


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    """float64 if any input is, else float32."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def at_least_float32(dtype: torch.dtype | None) -> torch.dtype:
    """The dtype for a tensor that must not drop below float32, in a module built with `dtype`."""
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which `nn.Linear` would multiply this tensor."""
    device = "cuda" if tensor.is_meta and is_rehearsing() else tensor.device.type
    if device != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def as_operands(name: str, other: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """`other` and `q` in the dtype in which they are multiplied."""
    dtype = product_dtype(q)
    if product_dtype(other) != dtype:
        raise TypeError(f"{name}: expected q's dtype {q.dtype}, got {other.dtype}")
    return other.to(dtype), q.to(dtype)


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Keeps a matrix product in its operands' dtype."""
    kind = device.type
    # Entering autocast takes as long as a launch. A traced graph may be run under it later.
    if kind == "meta" or not (torch.compiler.is_compiling() or torch.is_autocast_enabled(kind)):
        return contextlib.nullcontext()
    return torch.autocast(kind, enabled=False)


def rstd(x: Tensor, eps: float) -> Tensor:
    """(mean(x²) + eps)^-½ over the last dimension, which is dropped."""
    return torch.rsqrt(x.square().mean(-1) + eps)
