"""Manifold-constrained hyper-connections: n residual streams of width d, mixed per token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit.functional import _checks as check
from nnkit.functional._precision import compute_dtype, no_autocast, rstd

_STREAMS = (..., "streams", "width")


def check_mhc_expand(x: Tensor, streams: int) -> None:
    check.tensor("x", x, (..., "width"))
    check.integer("streams", streams)


def mhc_expand(x: Tensor, streams: int = 4) -> Tensor:
    """Copy x [..., d] into every stream: [..., n, d]."""
    check_mhc_expand(x, streams)
    # The detour through float32 makes backward sum the streams before it rounds.
    copies = x.to(compute_dtype(x)).unsqueeze(-2).expand(*x.shape[:-1], streams, x.shape[-1])
    return copies.to(x.dtype, copy=True, memory_format=torch.contiguous_format)


def check_mhc_sinkhorn(logits: Tensor, iters: int, eps: float) -> None:
    check.tensor("logits", logits, (..., "streams", "streams"))
    check.tensor("logits", logits, (..., logits.shape[-1], logits.shape[-1]))
    check.integer("iters", iters)
    check.number("eps", eps)


def mhc_sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Make logits [..., n, n] nearly doubly stochastic. The result has their dtype.

    A softmax over each row, plus eps, stands for the first of `iters` row normalisations. A column
    normalisation follows each, so the column sums are the tight ones.
    """
    check_mhc_sinkhorn(logits, iters, eps)
    with no_autocast(logits.device):
        comb = logits.to(compute_dtype(logits)).softmax(-1) + eps
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
        for _ in range(iters - 1):
            comb = comb / (comb.sum(-1, keepdim=True) + eps)
            comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb.to(logits.dtype)


def _check_projection(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float, *, head: bool
) -> None:
    check.tensor("x", x, _STREAMS)
    streams, width = x.shape[-2:]
    rows = streams if head else streams * (streams + 2)
    check.tensor("fn", fn, (rows, streams * width), device=x.device)
    check.tensor("scale", scale, (1 if head else 3,), device=x.device)
    check.tensor("base", base, (rows,), device=x.device)
    check.number("eps", eps)
    check.number("norm_eps", norm_eps)


def _project(x: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
    flat = x.flatten(-2)
    with no_autocast(x.device):
        return F.linear(flat, fn.to(x.dtype)) * rstd(flat, norm_eps).unsqueeze(-1)


def check_mhc_coefficients(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, sinkhorn_iters: int, eps: float, norm_eps: float
) -> None:
    _check_projection(x, fn, scale, base, eps, norm_eps, head=False)
    check.integer("sinkhorn_iters", sinkhorn_iters)


def mhc_coefficients(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """The float32 mixes pre [..., n], post [..., n] and comb [..., n, n] of x [..., n, d].

    With fn [2n + n², n·d], scale [3], base [2n + n²] and m = fn·flatten(x)·rstd(flatten(x)):

        pre  = σ(scale₀·m[:n] + base[:n]) + eps
        post = 2σ(scale₁·m[n:2n] + base[n:2n])
        comb = mhc_sinkhorn(scale₂·m[2n:] + base[2n:])
    """
    check_mhc_coefficients(x, fn, scale, base, sinkhorn_iters, eps, norm_eps)
    pre, post, comb_logits = unbalanced_coefficients(x, fn, scale, base, eps, norm_eps)
    return pre, post, mhc_sinkhorn(comb_logits, sinkhorn_iters, eps)


def unbalanced_coefficients(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """pre, post and the logits of comb."""
    streams, dtype = x.shape[-2], compute_dtype(x, fn, scale, base)
    parts = (streams, streams, streams * streams)
    mixes = _project(x.to(dtype), fn, norm_eps).split(parts, -1)
    pre, post, comb = (
        factor * mix + bias
        for factor, mix, bias in zip(scale.to(dtype), mixes, base.to(dtype).split(parts), strict=True)
    )
    return pre.sigmoid() + eps, 2 * post.sigmoid(), comb.unflatten(-1, (streams, streams))


def check_mhc_pre_apply_mix(x: Tensor, pre: Tensor) -> None:
    check.tensor("x", x, _STREAMS)
    check.tensor("pre", pre, x.shape[:-1], device=x.device)


def mhc_pre_apply_mix(x: Tensor, pre: Tensor) -> Tensor:
    """A sublayer's input Σᵢ preᵢ·xᵢ [..., d], from x [..., n, d] and pre [..., n]."""
    check_mhc_pre_apply_mix(x, pre)
    dtype = compute_dtype(x, pre)
    return (pre.to(dtype).unsqueeze(-1) * x.to(dtype)).sum(-2).to(x.dtype)


def check_mhc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> None:
    check.tensor("x", x, _STREAMS)
    check.tensor("y", y, (*x.shape[:-2], x.shape[-1]), device=x.device)
    check.tensor("post", post, x.shape[:-1], device=x.device)
    check.tensor("comb", comb, (*x.shape[:-1], x.shape[-2]), device=x.device)


def mhc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next streams x'ⱼ = postⱼ·y + Σᵢ comb[i, j]·xᵢ, in x's shape and dtype.

    y is [..., d], x [..., n, d], post [..., n] and comb [..., n, n].
    """
    check_mhc_post(y, x, post, comb)
    dtype = compute_dtype(y, x, post, comb)
    mixed = post.to(dtype).unsqueeze(-1) * y.to(dtype).unsqueeze(-2)
    # Not a matrix product, which torch's TF32 setting would let round the streams.
    for weights, stream in zip(comb.to(dtype).unbind(-2), x.to(dtype).unbind(-2), strict=True):
        mixed = torch.addcmul(mixed, weights.unsqueeze(-1), stream.unsqueeze(-2))
    return mixed.to(x.dtype)


def check_mhc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float) -> None:
    _check_projection(x, fn, scale, base, eps, norm_eps, head=True)


def mhc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6, norm_eps: float = 1e-6) -> Tensor:
    """Reduce the streams x [..., n, d] to Σᵢ pᵢ·xᵢ [..., d].

    p = σ(scale·fn·flatten(x)·rstd(flatten(x)) + base) + eps, with fn [n, n·d], scale [1] and base [n].
    """
    check_mhc_head(x, fn, scale, base, eps, norm_eps)
    wide = x.to(compute_dtype(x, fn, scale, base))
    pre = (scale * _project(wide, fn, norm_eps) + base).sigmoid() + eps
    return mhc_pre_apply_mix(wide, pre).to(x.dtype)


def check_mhc_block(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sublayer: Callable[[Tensor], Any],
    sinkhorn_iters: int,
    eps: float,
    norm_eps: float,
) -> None:
    check_mhc_coefficients(x, fn, scale, base, sinkhorn_iters, eps, norm_eps)
    if not callable(sublayer):
        raise TypeError(f"sublayer: expected a module or function, got {type(sublayer).__name__}")


def mixed_and_coefficients(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float, carried: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x mixed by `carried`, or else by its own pre; then its pre, post and comb."""
    pre, post, comb = mhc_coefficients(x, fn, scale, base, iters, eps, norm_eps)
    return mhc_pre_apply_mix(x, pre if carried is None else carried), pre, post, comb


def run_sublayer(sublayer: Callable[[Tensor], Any], mixed: Tensor) -> tuple[Tensor, tuple[Any, ...] | None]:
    """The sublayer's first output, checked, and its others. Those are None unless it returned a tuple or list."""
    result = sublayer(mixed)
    has_extras = isinstance(result, (tuple, list)) and len(result) > 0
    y = result[0] if has_extras else result
    check.tensor("the sublayer's output", y, mixed.shape, device=mixed.device)
    return y, tuple(result[1:]) if has_extras else None


def mhc_block(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sublayer: Callable[[Tensor], Any],
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Any:
    """One residual step: `mhc_coefficients`, `mhc_pre_apply_mix`, the sublayer, `mhc_post`.

    `sublayer` maps [..., d] to [..., d]. If it returns a tuple (y, *extras), this returns (x', *extras).
    """
    check_mhc_block(x, fn, scale, base, sublayer, sinkhorn_iters, eps, norm_eps)
    # One upcast for all three uses, so that backward sums their gradients before it rounds.
    wide = x.to(compute_dtype(x, fn, scale, base))
    mixed, _, post, comb = mixed_and_coefficients(wide, fn, scale, base, sinkhorn_iters, eps, norm_eps, None)
    y, extras = run_sublayer(sublayer, mixed.to(x.dtype))
    x = mhc_post(y, wide, post, comb).to(x.dtype)
    return x if extras is None else (x, *extras)
