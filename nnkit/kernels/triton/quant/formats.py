"""Conversions between float32 and the narrow formats, whose codes are held as uint8."""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED
from triton.language import target_info


@triton.jit
def to_e4m3(value: tl.tensor) -> tl.tensor:
    """The nearest FP8 code, with ties to even. It saturates at ±448, and NaN stays NaN."""
    if not INTERPRETED and target_info.cuda_capability_geq(8, 9):
        code: tl.constexpr = (
            "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
            "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
        )
        codes = tl.inline_asm_elementwise(code, "=r,f,f,f,f", [value], tl.uint8, True, 4)
    else:
        size = tl.minimum(tl.abs(value), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Floats near 2¹⁴ are 2⁻⁹ apart, as FP8's subnormals are.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(value == value, tl.where(size < 0.015625, subnormal, normal) | sign, 0x7F).to(tl.uint8)
    return codes


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Through float16, whose exponent bias is 8 more. GPUs before Ada have no instruction for it."""
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16)
    value = ((bits << 7) & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return tl.where(tl.abs(value) > 448.0, float("nan"), value)


@triton.jit
def to_e2m1(value: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Pack value·factor [a, b, 2n], which lies within ±6, into [a, b, n]. `factor` is a power of two.

    The code of a size s is min(2s, s + 2, s/2 + 4), rounded. Adding 2²³ rounds each once, with ties
    to the even code, and leaves it in the low bits.
    """
    WHOLE: tl.constexpr = 8388608.0
    size = tl.abs(value)
    fine = (size * (2.0 * factor) + WHOLE).to(tl.int32, bitcast=True)
    middle = (size * factor + (WHOLE + 2)).to(tl.int32, bitcast=True)
    coarse = (size * (0.5 * factor) + (WHOLE + 4)).to(tl.int32, bitcast=True)
    codes = tl.minimum(tl.minimum(fine, middle), coarse) | ((value.to(tl.int32, bitcast=True) >> 28) & 8)
    even, odd = tl.split(tl.reshape(codes, (value.shape[0], value.shape[1], value.shape[2] // 2, 2)))
    return (even + odd * 16).to(tl.uint8)


@triton.jit
def from_e2m1(packed: tl.tensor) -> tl.tensor:
    """Unpack [a, n] into [a, 2n]."""
    bits = packed.to(tl.int32)
    # The sign stays on top, and the rest lands on float32's lowest exponents, where the subnormals line up.
    spread = (tl.interleave(bits << 28, bits << 24) >> 6) & ~0x7E3FFFFF
    return spread.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def from_e8m0(scales: tl.tensor) -> tl.tensor:
    bits = scales.to(tl.int32)
    return tl.where(bits == 0, 1 << 22, tl.where(bits == 255, 0x7FC00000, bits << 23)).to(tl.float32, bitcast=True)
