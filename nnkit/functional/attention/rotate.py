"""Rotary position embedding of each head's last channels, after an optional RMSNorm."""

import math

import torch
from einops import rearrange
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype, rstd


def check_rotate(x: Tensor, turns: Tensor, eps: float | None, inverse: bool) -> None:
    check.tensor("x", x, (..., "heads", "head_dim"))
    check.tensor("turns", turns, (*x.shape[:-2], 2, "pairs?"), dtypes=check.WIDE_FLOATS, device=x.device)
    if 2 * turns.shape[-1] > x.shape[-1]:
        raise ValueError(f"turns: expected at most {x.shape[-1] // 2} pairs, got shape {list(turns.shape)}")
    if x.shape[-1] % 2:
        raise ValueError(f"x: expected an even head_dim, got shape {list(x.shape)}")
    if eps is not None:
        check.number("eps", eps, open_low=True)
    check.flag("inverse", inverse)


def rotate(x: Tensor, turns: Tensor, eps: float | None = None, inverse: bool = False) -> Tensor:
    """Turn the last P adjacent pairs of x [..., H, D] by the angles whose cosines and sines are turns [..., 2, P].

    With `eps`, each head is first scaled to an RMS of 1. `turns` gets no gradient.
    """
    check_rotate(x, turns, eps, inverse)
    wide = x.to(compute_dtype(x))
    if eps is not None:
        wide = wide * rstd(wide, eps).unsqueeze(-1)
    cos, sin = turns.detach().to(wide.dtype).unsqueeze(-3).unbind(-2)
    sin, kept = -sin if inverse else sin, x.shape[-1] - 2 * turns.shape[-1]
    even, odd = wide[..., kept::2], wide[..., kept + 1 :: 2]
    turned = rearrange(torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1), "... p two -> ... (p two)")
    return torch.cat([wide[..., :kept], turned], -1).to(x.dtype)


def frequencies(
    rope_dim: int, base: float, factor: float, original_length: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Each pair's angle per position. YaRN slows by `factor` the pairs that turn seldom in `original_length`."""
    pair = torch.arange(rope_dim // 2, dtype=dtype, device=device)
    plain = 1 / base ** (2 * pair / rope_dim)
    if factor == 1:
        return plain
    # A ramp, from the pair that makes 32 turns to the one that makes one.
    first, last = (rope_dim * math.log(original_length / (n * 2 * math.pi)) / (2 * math.log(base)) for n in (32, 1))
    first, last = max(math.floor(first), 0), min(math.ceil(last), rope_dim - 1)
    return plain.lerp(plain / factor, ((pair - first) / (last - first or 1e-3)).clamp(0, 1))


def turns_at(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions.unsqueeze(-1) * frequencies
    return torch.stack([angles.cos(), angles.sin()], -2)
