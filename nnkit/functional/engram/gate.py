"""Engram's gate: how much of a looked-up value each stream takes."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype, rstd


def check_engram_gate(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    clamp_value: float,
    eps: float,
    mask: Tensor | None,
) -> None:
    check.tensor("x", x, (..., "streams", "width"))
    streams, width = x.shape[-2:]
    check.tensor("kv", kv, (*x.shape[:-2], (streams + 1) * width), device=x.device)
    check.tensor("weight_hidden", weight_hidden, (streams, width), device=x.device)
    check.tensor("weight_embed", weight_embed, (streams, width), device=x.device)
    check.number("clamp_value", clamp_value, open_low=True)
    check.number("eps", eps)
    if mask is not None:
        check.tensor("mask", mask, x.shape[:-2], dtypes=(torch.bool,), device=x.device)


def gate_statistics(
    x: Tensor, keys: Tensor, weight: Tensor, clamp_value: float, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Per token and stream: the weighted dot product, the gate, and the rstd of x and of the key."""
    dot, rstd_x, rstd_key = (x * weight * keys).sum(-1), rstd(x, eps), rstd(keys, eps)
    z = dot * rstd_x * rstd_key * x.shape[-1] ** -0.5
    return dot, (z.sign() * z.abs().clamp_min(clamp_value).sqrt()).sigmoid(), rstd_x, rstd_key


def gated_values(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    clamp_value: float,
    eps: float,
    mask: Tensor | None,
) -> Tensor:
    """gateᵢ·v [..., n, d], unrounded, for arguments that `check_engram_gate` has accepted."""
    dtype = compute_dtype(x, kv, weight_hidden, weight_embed)
    streams, width = x.shape[-2:]
    if mask is not None:
        # A gate of 0 would let a NaN through. Ones, unlike zeros, have a finite rstd for any eps.
        x, kv = x.where(mask[..., None, None], 1.0), kv.where(mask.unsqueeze(-1), 1.0)
    keys, value = kv.to(dtype).unflatten(-1, (streams + 1, width)).split((streams, 1), -2)
    weight = weight_hidden.to(dtype) * weight_embed.to(dtype)
    gate = gate_statistics(x.to(dtype), keys, weight, clamp_value, eps)[1]
    if mask is not None:
        gate = gate.where(mask.unsqueeze(-1), 0.0)
    return gate.unsqueeze(-1) * value


def engram_gate(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    clamp_value: float = 1e-6,
    eps: float = 1e-20,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """Add a gated value to each stream of x [..., n, d]. The result has x's dtype.

    kv [..., (n + 1)·d] holds a key kᵢ per stream, then one value v. Both weights are [n, d].

        zᵢ  = Σ(xᵢ·weight_hiddenᵢ·weight_embedᵢ·kᵢ)·rstd(xᵢ)·rstd(kᵢ)/√d
        x'ᵢ = xᵢ + σ(sign(zᵢ)·√max(|zᵢ|, clamp_value))·v

    Where the bool `mask` [...] is False, x passes through, and a NaN or an infinity in that token's kv
    reaches no output and no gradient.
    """
    check_engram_gate(x, kv, weight_hidden, weight_embed, clamp_value, eps, mask)
    wide = x.to(compute_dtype(x, kv, weight_hidden, weight_embed))
    return (wide + gated_values(wide, kv, weight_hidden, weight_embed, clamp_value, eps, mask)).to(x.dtype)
