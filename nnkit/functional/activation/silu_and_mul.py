"""SwiGLU, plain and scaled."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional._formats import to_e4m3

# A scale and its reciprocal are both normal float32 numbers.
_MIN_SCALE, _MAX_SCALE = 2.0**-126, 2.0**126
_CLAMP_KEEPS_BOUNDS = torch.__version__ < "2.14"


def check_limit(limit: float | None) -> None:
    if limit is not None:
        check.number("limit", limit)


def check_gate_and_up(x: Tensor) -> None:
    check.tensor("x", x, (..., "2·width"))
    if x.shape[-1] % 2:
        raise ValueError(f"x: expected an even last dimension, got shape {list(x.shape)}")


def check_silu_and_mul(x: Tensor, limit: float | None, out_dtype: torch.dtype | None) -> None:
    check_gate_and_up(x)
    check_limit(limit)
    check.choice("out_dtype", out_dtype, (None, *check.FLOATS))


def check_scaled_silu_and_mul(x: Tensor, scale: Tensor | float, out_dtype: torch.dtype) -> None:
    check_gate_and_up(x)
    if isinstance(scale, Tensor):
        check.tensor("scale", scale, (...,), dtypes=check.WIDE_FLOATS, device=x.device)
        if scale.numel() != 1:
            raise ValueError(f"scale: expected shape [] or another with one element, got {list(scale.shape)}")
    else:
        check.number("scale", scale, low=_MIN_SCALE, high=_MAX_SCALE)
    check.choice("out_dtype", out_dtype, (check.FP8, *check.FLOATS))


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    """A value at a bound keeps its gradient, as in the kernels. From torch 2.14 on, `clamp` drops it."""
    clamped = x.clamp(low, high)
    return clamped if _CLAMP_KEEPS_BOUNDS else x.where(x == clamped, clamped)


def silu_and_mul(x: Tensor, limit: float | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    """SiLU(min(gate, limit))·clip(up, -limit, limit) [..., d], from x [..., 2d] = [gate, up].

    A limit of None or 0 clamps nothing. The result has `out_dtype`, by default x's.
    """
    check_silu_and_mul(x, limit, out_dtype)
    gate, up = x.to(compute_dtype(x)).chunk(2, -1)
    if limit:
        gate, up = _clamped(gate, -math.inf, limit), _clamped(up, -limit, limit)
    return (F.silu(gate) * up).to(out_dtype or x.dtype)


def scaled_silu_and_mul(x: Tensor, scale: Tensor | float, out_dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """SiLU(gate)·up/scale [..., d], from x [..., 2d] = [gate, up]. It has no gradient.

    `scale` is a positive number, or a float32 tensor of one element. FP8 saturates at ±448, and NaN stays NaN.
    """
    check_scaled_silu_and_mul(x, scale, out_dtype)
    product = silu_and_mul(x.detach(), None, compute_dtype(x))
    divisor = scale.detach().reshape(()) if isinstance(scale, Tensor) else product.new_full((), scale)
    scaled = product * divisor.to(product.dtype).reciprocal()
    return to_e4m3(scaled) if out_dtype == check.FP8 else scaled.to(out_dtype)
