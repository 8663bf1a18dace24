"""The coefficients by which a token's streams are mixed, from the streams themselves."""

from torch import Tensor
from torch.nn import functional as F

from nnkit import _checks as check
from nnkit._precision import compute_dtype, no_autocast, rstd
from nnkit.functional.mhc.sinkhorn import mhc_sinkhorn


def check_projection(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float, *, head: bool
) -> None:
    check.tensor("x", x, (..., "streams", "width"))
    streams, width = x.shape[-2:]
    rows = streams if head else streams * (streams + 2)
    check.tensor("fn", fn, (rows, streams * width), device=x.device)
    check.tensor("scale", scale, (1 if head else 3,), device=x.device)
    check.tensor("base", base, (rows,), device=x.device)
    check.number("eps", eps)
    check.number("norm_eps", norm_eps)


def project(x: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
    flat = x.flatten(-2)
    with no_autocast(x.device):
        return F.linear(flat, fn.to(x.dtype)) * rstd(flat, norm_eps).unsqueeze(-1)


def check_mhc_coefficients(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, sinkhorn_iters: int, eps: float, norm_eps: float
) -> None:
    check_projection(x, fn, scale, base, eps, norm_eps, head=False)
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
    streams, dtype = x.shape[-2], compute_dtype(x, fn, scale, base)
    parts = (streams, streams, streams * streams)
    mixes = project(x.to(dtype), fn, norm_eps).split(parts, -1)
    pre, post, comb = (
        factor * mix + bias
        for factor, mix, bias in zip(scale.to(dtype), mixes, base.to(dtype).split(parts), strict=True)
    )
    return (
        pre.sigmoid() + eps,
        2 * post.sigmoid(),
        mhc_sinkhorn(comb.unflatten(-1, (streams, streams)), sinkhorn_iters, eps),
    )
