"""mhc_head: a block's launches, for pre alone."""

from torch import Tensor

from nnkit.kernels.tilelang.mhc.block import enter_forward


def head_forward(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float, *outputs: Tensor
) -> None:
    out, pre, stats = outputs
    enter_forward(x, None, fn, scale, base, 0, eps, norm_eps, out, pre, None, None, stats)
