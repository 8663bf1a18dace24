"""mhc_head: a block's launches, for pre alone."""

from torch import Tensor

from nnkit.kernels.triton.mhc.coefficients import finish_coefficients
from nnkit.kernels.triton.mhc.pre_apply_mix import pre_apply_mix_forward
from nnkit.kernels.triton.mhc.project import project


def head_forward(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float, *outputs: Tensor
) -> None:
    out, pre, stats = outputs
    finish_coefficients(project(x, fn), x.shape[-1], scale, base, 0, eps, norm_eps, pre, None, None, stats)
    pre_apply_mix_forward(x, pre, out)
