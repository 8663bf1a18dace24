"""The Sinkhorn-momentum optimizer, and the choice of parameters that it suits."""

from nnkit.optim.sinkhorn import SinkhornOptimizer
from nnkit.optim.split import split_parameters

__all__ = ["SinkhornOptimizer", "split_parameters"]
