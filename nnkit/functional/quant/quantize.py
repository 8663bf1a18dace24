"""Quantisation in groups along the last dimension, to FP8, MXFP8 or MXFP4. Nothing here has a gradient."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional._formats import E2M1_MAX, E4M3_MAX, E8M0_NAN, from_e8m0, to_e2m1, to_e4m3, to_e8m0
from nnkit.functional.activation.silu_and_mul import check_gate_and_up, check_limit, silu_and_mul

GROUP_SIZES = (32, 64, 128)
# The MX standard has groups of 32, and Hopper's block-scaled product groups of 128.
DEFAULT_GROUP_SIZES = {"fp8": 128, "mxfp8": 32, "mxfp4": 32}
# Keeps the scale of a group of zeros, and its reciprocal, finite.
MIN_AMAX = 1e-10


def _check_settings(width: int, group_size: int | None, fmt: str, scale_layout: str) -> None:
    check.choice("fmt", fmt, tuple(DEFAULT_GROUP_SIZES))
    group_size = DEFAULT_GROUP_SIZES[fmt] if group_size is None else group_size
    check.integer("group_size", group_size)
    check.choice("group_size", group_size, GROUP_SIZES)
    if width % group_size:
        raise ValueError(f"group_size: expected a divisor of the quantised width {width}, got {group_size}")
    check.choice("scale_layout", scale_layout, ("row", "column"))


def check_quantize(x: Tensor, group_size: int | None, fmt: str, scale_layout: str) -> None:
    check.tensor("x", x, (..., "width"))
    _check_settings(x.shape[-1], group_size, fmt, scale_layout)


def check_silu_and_mul_quant(
    x: Tensor, group_size: int | None, fmt: str, limit: float | None, scale_layout: str
) -> None:
    check_gate_and_up(x)
    _check_settings(x.shape[-1] // 2, group_size, fmt, scale_layout)
    check_limit(limit)


def quantize(
    x: Tensor, group_size: int | None = None, fmt: str = "fp8", *, scale_layout: str = "row"
) -> tuple[Tensor, Tensor]:
    """Data and scales [..., d/group_size] from x [..., d]. A group's amax is its largest size, at least 1e-10.

    "fp8": float8_e4m3fn data [..., d], and float32 scales amax/448.
    "mxfp8": the same data, and uint8 E8M0 scales, amax/448 rounded up to a power of two.
    "mxfp4": uint8 data [..., d/2] of E2M1 pairs, and uint8 E8M0 scales, amax/6 rounded up to a power of two.
    `group_size` is by default 128 for the first, and 32 for the others. A group with a NaN or an infinity gets a NaN
    scale. With `scale_layout="column"` the scales' last dimension is outermost in memory, as torch's block-scaled
    matrix product wants it.
    """
    check_quantize(x, group_size, fmt, scale_layout)
    group_size = group_size or DEFAULT_GROUP_SIZES[fmt]
    groups = x.detach().contiguous().to(compute_dtype(x)).unflatten(-1, (x.shape[-1] // group_size, group_size))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_AMAX).float()
    # Products with reciprocals have the same bits on every device. torch's division by a number does not.
    if fmt == "fp8":
        scales = (amax * (1 / E4M3_MAX)).where(amax.isfinite(), torch.nan)
        data = to_e4m3(groups * scales.reciprocal())
    elif fmt == "mxfp8":
        scales = to_e8m0(amax * (1 / E4M3_MAX))
        data = to_e4m3(groups / from_e8m0(scales))
    else:
        scales = to_e8m0(amax * (1 / E2M1_MAX))
        data = to_e2m1((groups / from_e8m0(scales)).where(scales != E8M0_NAN, 0.0))
    scales = scales.squeeze(-1)
    if scale_layout == "column":
        # `contiguous` would keep the strides of a dimension of size 1, which the product checks.
        scales = scales.movedim(-1, 0).clone(memory_format=torch.contiguous_format).movedim(0, -1)
    return data.flatten(-2), scales


def silu_and_mul_quant(
    x: Tensor, group_size: int | None = None, fmt: str = "fp8", limit: float | None = None, *, scale_layout: str = "row"
) -> tuple[Tensor, Tensor]:
    """`quantize` of the unrounded `silu_and_mul(x, limit)`, from x [..., 2d] = [gate, up]."""
    check_silu_and_mul_quant(x, group_size, fmt, limit, scale_layout)
    return quantize(silu_and_mul(x.detach(), limit, compute_dtype(x)), group_size, fmt, scale_layout=scale_layout)
