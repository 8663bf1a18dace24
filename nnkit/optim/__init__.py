"""The optimizers, the choice of the parameters that are tables, and clipping for sparse gradients."""

from nnkit.optim.clip import clip_grad_norm_
from nnkit.optim.hybrid import HybridOptimizer
from nnkit.optim.muon import Muon
from nnkit.optim.sinkhorn import SinkhornOptimizer
from nnkit.optim.split import split_parameters

__all__ = ["HybridOptimizer", "Muon", "SinkhornOptimizer", "clip_grad_norm_", "split_parameters"]
