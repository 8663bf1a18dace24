"""The Sinkhorn-momentum optimizer, the choice of parameters that it suits, and clipping for sparse gradients."""

from nnkit.optim.clip import clip_grad_norm_
from nnkit.optim.sinkhorn import SinkhornOptimizer
from nnkit.optim.split import split_parameters

__all__ = ["SinkhornOptimizer", "clip_grad_norm_", "split_parameters"]
