"""The end of the residual streams."""

from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit.functional.mhc.coefficients import check_projection, project
from nnkit.functional.mhc.pre_apply_mix import mhc_pre_apply_mix


def check_mhc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float) -> None:
    check_projection(x, fn, scale, base, eps, norm_eps, head=True)


def mhc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6, norm_eps: float = 1e-6) -> Tensor:
    """Reduce the streams x [..., n, d] to Σᵢ pᵢ·xᵢ [..., d].

    p = σ(scale·fn·flatten(x)·rstd(flatten(x)) + base) + eps, with fn [n, n·d], scale [1] and base [n].
    """
    check_mhc_head(x, fn, scale, base, eps, norm_eps)
    wide = x.to(compute_dtype(x, fn, scale, base))
    pre = (scale * project(wide, fn, norm_eps) + base).sigmoid() + eps
    return mhc_pre_apply_mix(wide, pre).to(x.dtype)
