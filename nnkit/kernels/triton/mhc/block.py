"""The launches that lead from the streams to a sublayer's input."""

from typing import Any

from torch import Tensor

from nnkit.kernels.triton.mhc.coefficients import finish_coefficients
from nnkit.kernels.triton.mhc.pre_apply_mix import pre_apply_mix_forward
from nnkit.kernels.triton.mhc.project import project


def enter_forward(x: Tensor, carried: Tensor | None, fn: Tensor, *rest: Any, update: Any = None) -> None:
    """With `update`, the arguments of mhc_post, x is first made from them."""
    *settings, mixed, pre, post, comb, stats = rest
    partials = project(x, fn, update, carried, None if carried is None else mixed)
    finish_coefficients(partials, x.shape[-1], *settings, pre, post, comb, stats)
    if carried is None:
        pre_apply_mix_forward(x, pre, mixed)
