"""Gated activations."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit.functional import _checks as check
from nnkit.functional._precision import compute_dtype


def check_limit(limit: float | None) -> None:
    if limit is not None:
        check.number("limit", limit)


def check_silu_and_mul(x: Tensor, limit: float | None, out_dtype: torch.dtype | None) -> None:
    check.tensor("x", x, (..., "2·width"))
    if x.shape[-1] % 2:
        raise ValueError(f"x: expected an even last dimension, got shape {list(x.shape)}")
    check_limit(limit)
    check.choice("out_dtype", out_dtype, (None, *check.FLOATS))


def silu_and_mul(x: Tensor, limit: float | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    """SiLU(min(gate, limit))·clip(up, -limit, limit) [..., d], from x [..., 2d] = [gate, up].

    A limit of None or 0 clamps nothing. The result has `out_dtype`, by default x's.
    """
    check_silu_and_mul(x, limit, out_dtype)
    gate, up = x.to(compute_dtype(x)).chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (F.silu(gate) * up).to(out_dtype or x.dtype)
