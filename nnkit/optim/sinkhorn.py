"""SinkhornOptimizer: a torch optimizer whose step is `nnkit.ops.sinkhorn_update` on every table, or on none."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nnkit.optim._base import Optimizer, check_settings


class SinkhornOptimizer(Optimizer):
    """Momentum whose rows and columns are balanced to equal norms, for embedding tables and output heads.

    Every parameter is a matrix with one row per token or n-gram; `nnkit.split_parameters` finds them.
    A row whose momentum is at most `tau` times the mean stays still, and the others move by an RMS of
    `gamma`·`lr`. `steps` counts the row and column normalisations and is odd. `weight_decay` is decoupled.

    With a sparse gradient, a step reads and writes only the rows that move.

    A parameter may be a DTensor that is split by rows or replicated. Then every rank of its mesh must step.

    `stochastic_rounding` keeps updates smaller than a 16-bit parameter's spacing from being lost.
    Its noise depends only on `seed`, the parameter's position and its step count, and on a shard's first row.

    A step with a gradient that is not finite changes nothing, and counts in `skipped_steps`. The next step warns of
    it, and raises FloatingPointError after 50 in a row. A step that runs out of memory changes nothing either.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        steps: int = 11,
        tau: float = 1e-3,
        gamma: float = 0.18,
        eps: float = 1e-20,
        weight_decay: float = 0.0,
        momentum_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "steps": steps,
            "tau": tau,
            "gamma": gamma,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum_dtype": momentum_dtype,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        check_settings(defaults)
        super().__init__(params, defaults)
