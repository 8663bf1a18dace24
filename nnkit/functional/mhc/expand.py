"""The start of the residual streams."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype


def check_mhc_expand(x: Tensor, streams: int) -> None:
    check.tensor("x", x, (..., "width"))
    check.integer("streams", streams)


def mhc_expand(x: Tensor, streams: int = 4) -> Tensor:
    """Copy x [..., d] into every stream: [..., n, d]."""
    check_mhc_expand(x, streams)
    # The detour through float32 makes backward sum the streams before it rounds.
    copies = x.to(compute_dtype(x)).unsqueeze(-2).expand(*x.shape[:-1], streams, x.shape[-1])
    return copies.to(x.dtype, copy=True, memory_format=torch.contiguous_format)
