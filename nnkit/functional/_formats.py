"""The narrow formats: FP8 (E4M3), FP4 (E2M1) and power-of-two scales (E8M0)."""

import torch
from torch import Tensor

from nnkit._checks import FP8

E4M3_MAX = 448.0
E2M1_MAX = 6.0
E8M0_NAN = 255


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """uint8 [..., 2n] below 16 as [..., n], the even one in the low nibble."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def to_e4m3(values: Tensor) -> Tensor:
    """The nearest FP8 value, with ties to even. It saturates, and NaN stays NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(FP8)


def to_e2m1(values: Tensor) -> Tensor:
    """Bytes [..., n] from values [..., 2n], the even one in the low nibble. Ties go to the even code."""
    size = values.abs().clamp(max=E2M1_MAX)
    # Codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return pack_nibbles((codes + 8 * values.signbit()).to(torch.uint8))


def from_e2m1(packed: Tensor) -> Tensor:
    """float32 [..., 2n] from bytes [..., n]."""
    codes = unpack_nibbles(packed)
    steps = (codes & 7).float()
    size = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
    return size.where(codes < 8, -size)


def to_e8m0(scales: Tensor) -> Tensor:
    """Round positive float32 up to a power of two. What is not finite becomes NaN."""
    exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
    return exponents.where(scales.isfinite(), E8M0_NAN).to(torch.uint8)


def from_e8m0(scales: Tensor) -> Tensor:
    """float32 2^(byte − 127), or NaN for 255."""
    bits = scales.int()
    return (bits << 23).where(bits > 0, 1 << 22).view(torch.float32).where(bits < E8M0_NAN, torch.nan)
