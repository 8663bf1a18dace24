"""A linear layer on 4-bit weights, with activations rounded per token."""

import functools

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional.quant.int4_gemm import exact_product, unpack_int4

# A sum of products 127 · −8 stays in int32.
MAX_LINEAR_WIDTH = 2**21
# The least magnitude that a token is scaled by. It keeps the scale and its inverse normal numbers.
LEAST_AMAX = 2.0**-100
# The kernels pad a row to whole runs of this size, so only its groups suit any width: the last may be shorter.
GROUP_SIZE = 32


def check_int4_settings(width: int, group_size: int | None, activation_bits: int) -> None:
    check.integer("activation_bits", activation_bits)
    check.choice("activation_bits", activation_bits, (8, 4))
    if group_size is not None:
        check.integer("group_size", group_size)
        if group_size not in (32, 64) and group_size % 128:
            raise ValueError(f"group_size: expected None, 32, 64 or a multiple of 128, got {group_size}")
        if width % group_size and group_size != GROUP_SIZE:
            raise ValueError(f"group_size: expected a divisor of the {width} input features, got {group_size}")


def check_int4_linear(
    x: Tensor, packed_weight: Tensor, scales: Tensor, bias: Tensor | None, group_size: int | None, activation_bits: int
) -> None:
    check.tensor("x", x, (..., "K"))
    width = x.shape[-1]
    if width > MAX_LINEAR_WIDTH:
        raise ValueError(f"x: expected up to {MAX_LINEAR_WIDTH} features, got {width}")
    check_int4_settings(width, group_size, activation_bits)
    check.tensor("packed_weight", packed_weight, ("N", (width + 1) // 2), dtypes=(torch.uint8,), device=x.device)
    groups, outputs = -(-width // (group_size or width)), packed_weight.shape[0]
    check.tensor("scales", scales, (groups, outputs), dtypes=check.WIDE_FLOATS, device=x.device)
    if bias is not None:
        check.tensor("bias", bias, (outputs,), device=x.device)


def int4_linear(
    x: Tensor,
    packed_weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    group_size: int | None = None,
    activation_bits: int = 8,
) -> Tensor:
    """x [..., K], rounded per token, times packed weights [N, ⌈K/2⌉] with scales [groups, N]: [..., N] in x's dtype.

    With top = 2^(activation_bits − 1) − 1, a token's codes are round(x · top / max|x|). One that is not finite
    gives NaN.
    """
    check_int4_linear(x, packed_weight, scales, bias, group_size, activation_bits)
    width, wide = x.shape[-1], x.to(compute_dtype(x))
    amax = wide.abs().amax(-1, keepdim=True).clamp_min(LEAST_AMAX)
    # With a Python number on either side, torch would multiply by a reciprocal and round twice.
    top = torch.full_like(amax, 2 ** (activation_bits - 1) - 1)
    codes = (wide * (top / amax)).round().nan_to_num(0)
    weight, size = unpack_int4(packed_weight)[:, :width], group_size or width
    groups = zip(codes.split(size, -1), weight.split(size, -1), scales.to(wide.dtype), strict=True)
    total = functools.reduce(torch.add, (exact_product(left, right) * scale for left, right, scale in groups))
    out = total * torch.where(amax.isfinite(), amax / top, torch.nan)
    return (out if bias is None else out + bias).to(x.dtype)
