"""The launches that lead from the streams, or from the block before, to a sublayer's input."""

from torch import Tensor

from nnkit.kernels.triton.mhc.coefficients import finish_coefficients
from nnkit.kernels.triton.mhc.pre_apply_mix import mix_forward
from nnkit.kernels.triton.mhc.project import project


def enter_forward(
    x: Tensor,
    carried: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
    mixed: Tensor,
    stats: Tensor,
    pre: Tensor,
    post: Tensor,
    comb: Tensor,
    update: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
) -> None:
    partials = project(x, fn, update, carried, None if carried is None else mixed)
    finish_coefficients(partials, x.shape[-1], scale, base, iters, eps, norm_eps, stats, pre, post, comb)
    if carried is None:
        mix_forward(x, pre, mixed)


def border_forward(
    before: Tensor,
    y: Tensor,
    last_post: Tensor,
    last_comb: Tensor,
    carried: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
    x: Tensor,
    mixed: Tensor,
    stats: Tensor,
    pre: Tensor,
    post: Tensor,
    comb: Tensor,
) -> None:
    update = (y, before, last_post, last_comb)
    enter_forward(x, carried, fn, scale, base, iters, eps, norm_eps, mixed, stats, pre, post, comb, update)
