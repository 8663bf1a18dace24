"""Signed 4-bit integers, two to a byte, and their matrix products."""

import functools

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._checks import require
from nnkit._precision import no_autocast
from nnkit.functional._formats import pack_nibbles, unpack_nibbles

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# The same bytes, however they are held.
PACKED = (torch.uint8, torch.int8)
# With 2 more, a sum of products −8 · −8 would reach 2³¹.
MAX_GEMM_WIDTH = 2**25 - 2
# Sums of this many products are exact in float32. The factors are exact in TF32 and bfloat16 too.
_EXACT_WIDTH = 2**13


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


def exact_product(a: Tensor, b: Tensor) -> Tensor:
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
    return exact_product(unpack_int4(a_packed), unpack_int4(b_packed))
