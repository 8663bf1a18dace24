"""Muon: a torch optimizer that moves each matrix along its orthogonalised momentum."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nnkit.functional.muon.orthogonalize import Coefficients
from nnkit.optim._base import Optimizer, check_settings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Muon(Optimizer):
    """DeepSeek-V4's Muon. A parameter [..., n, m] is a batch of matrices, each of which moves on its own:

        W = (1 − lr·weight_decay)·W − lr·gamma·√max(n, m)·orthogonalize(momentum direction)

    `split_rows` cuts each matrix into several, as `torch.split` does: a fused gate and up projection, or heads.
    `coefficients` are those of `nnkit.ops.orthogonalize`. `stochastic_rounding` keeps updates smaller than a 16-bit
    parameter's spacing from being lost.

    Under DistributedDataParallel, and for DTensors, each matrix is orthogonalised on one rank, so every rank must step.
    `group` replaces the former's ranks: those that hold the same plain parameters and gradients.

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
        weight_decay: float = 0.1,
        gamma: float = 0.18,
        split_rows: int | Sequence[int] | None = None,
        coefficients: Coefficients = None,
        momentum_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        seed: int = 0,
        group: "ProcessGroup | None" = None,
    ) -> None:
        defaults = {
            "rule": "muon",
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "weight_decay": weight_decay,
            "gamma": gamma,
            "split_rows": split_rows,
            "coefficients": coefficients,
            "momentum_dtype": momentum_dtype,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        check_settings(defaults)
        super().__init__(params, defaults, group)
