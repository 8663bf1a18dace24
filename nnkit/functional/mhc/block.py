"""One residual step around a sublayer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional.mhc.coefficients import check_mhc_coefficients, mhc_coefficients
from nnkit.functional.mhc.post import mhc_post
from nnkit.functional.mhc.pre_apply_mix import mhc_pre_apply_mix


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
