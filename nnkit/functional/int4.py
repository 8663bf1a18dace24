"""Signed 4-bit integers, two to a byte, and their matrix products."""

import functools

import torch
from torch import Tensor

from nnkit.functional import _checks as check
from nnkit.functional._formats import pack_nibbles, unpack_nibbles
from nnkit.functional._precision import compute_dtype, no_autocast
from nnkit.functional._values import require

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# The same bytes, however they are held.
PACKED = (torch.uint8, torch.int8)
# With 2 more, a sum of products −8 · −8 would reach 2³¹.
MAX_GEMM_WIDTH = 2**25 - 2
# A sum of products 127 · −8 stays in int32.
MAX_LINEAR_WIDTH = 2**21
# Sums of this many products are exact in float32. The factors are exact in TF32 and bfloat16 too.
_EXACT_WIDTH = 2**13
# The least magnitude that a token is scaled by. It keeps the scale and its inverse normal numbers.
LEAST_AMAX = 2.0**-100
# The kernels pad a row to whole runs of this size, so only its groups suit any width: the last may be shorter.
GROUP_SIZE = 32


def pack_int4(x: Tensor) -> Tensor:
    """Integers [..., K] from −8 to 7 as uint8 [..., K/2]: two's complement, the even element in the low nibble.

    It waits for the device to check the values, except in a compiled or captured graph, which asserts them.
    """
    check.tensor("x", x, (..., "K"), dtypes=_SIGNED + _UNSIGNED)
    if x.shape[-1] % 2:
        raise ValueError(f"x: expected an even last dimension, got shape {list(x.shape)}")
    # torch cannot compare the wider unsigned dtypes. Their upper halves read as negative.
    signed = x.view(_SIGNED[_UNSIGNED.index(x.dtype)]) if x.dtype in _UNSIGNED else x
    fits = (signed >= (0 if x.dtype in _UNSIGNED else -8)) & (signed <= 7)
    message = "x: expected values from -8 to 7"
    on_gpu = x.device.type == "cuda"
    if torch.compiler.is_compiling() or x.is_meta or (on_gpu and torch.cuda.is_current_stream_capturing()):
        require(fits, message)
    elif not fits.all():
        value = int(signed[~fits][0])
        raise ValueError(f"{message}, got {value % 256**x.itemsize if x.dtype in _UNSIGNED else value}")
    return pack_nibbles((signed & 15).to(torch.uint8)).contiguous()


def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`: bytes [..., K/2], as uint8 or int8, to int8 [..., K]."""
    check.tensor("packed", packed, (..., "K/2"), dtypes=PACKED)
    return (unpack_nibbles(packed.view(torch.uint8)).to(torch.int8) ^ 8) - 8


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    """a [..., K] times b [N, K]ᵀ in int32, for integers of 8 and of 4 bits. Few devices multiply integer matrices."""
    with no_autocast(a.device):
        runs = zip(a.split(_EXACT_WIDTH, -1), b.split(_EXACT_WIDTH, -1), strict=True)
        return functools.reduce(torch.add, ((left.float() @ right.float().T).int() for left, right in runs))


def check_int4_gemm(a_packed: Tensor, b_packed: Tensor) -> None:
    check.tensor("a_packed", a_packed, (..., "K/2"), dtypes=PACKED)
    size = a_packed.shape[-1]
    if 2 * size > MAX_GEMM_WIDTH:
        raise ValueError(f"a_packed: expected K up to {MAX_GEMM_WIDTH}, which int32 sums exactly, got {2 * size}")
    check.tensor("b_packed", b_packed, ("N", size), dtypes=PACKED, device=a_packed.device)


def int4_gemm(a_packed: Tensor, b_packed: Tensor) -> Tensor:
    """A · Bᵀ, exactly, for packed A [..., K/2] and B [N, K/2]: int32 [..., N]."""
    check_int4_gemm(a_packed, b_packed)
    return _exact_product(unpack_int4(a_packed), unpack_int4(b_packed))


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
    total = functools.reduce(torch.add, (_exact_product(left, right) * scale for left, right, scale in groups))
    out = total * torch.where(amax.isfinite(), amax / top, torch.nan)
    return (out if bias is None else out + bias).to(x.dtype)
