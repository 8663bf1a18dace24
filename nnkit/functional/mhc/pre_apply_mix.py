"""From the streams to a sublayer's input."""

from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype


def check_mhc_pre_apply_mix(x: Tensor, pre: Tensor) -> None:
    check.tensor("x", x, (..., "streams", "width"))
    check.tensor("pre", pre, x.shape[:-1], device=x.device)


def mhc_pre_apply_mix(x: Tensor, pre: Tensor) -> Tensor:
    """A sublayer's input Σᵢ preᵢ·xᵢ [..., d], from x [..., n, d] and pre [..., n]."""
    check_mhc_pre_apply_mix(x, pre)
    dtype = compute_dtype(x, pre)
    return (pre.to(dtype).unsqueeze(-1) * x.to(dtype)).sum(-2).to(x.dtype)
