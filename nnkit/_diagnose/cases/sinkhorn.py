"""Cases of the optimizer's ops. A table has a row for each token."""

from typing import Any

import torch
from torch import Tensor

from nnkit._diagnose.case import ODD_WIDTH, Arguments, Case, Maker


def table(make: Maker, width: int, dtype: torch.dtype | None = None) -> Tensor:
    return make.normal(make.tokens, width, dtype=dtype or make.dtype)


def momentum_inputs(
    make: Maker, width: int, momentum_dtype: torch.dtype = torch.float32, nesterov: bool = True
) -> Arguments:
    buffer = table(make, width, momentum_dtype)
    return {"grad": table(make, width), "momentum_buffer": buffer, "beta1": 0.9, "nesterov": nesterov}


def scaled_inputs(make: Maker, width: int, masked: bool = False) -> Arguments:
    row_scale = make.uniform(make.tokens, low=0.5, high=2.0)
    if masked:
        row_scale[1::3] = 0
    return {
        "matrix": table(make, width),
        "row_scale": row_scale,
        "col_scale": make.uniform(width, low=0.5, high=2.0),
        "eps": 1e-20,
    }


def finalize_inputs(make: Maker, **sizes: Any) -> Arguments:
    return scaled_inputs(make, **sizes) | {"alpha": 3.0}


def update_inputs(
    make: Maker, width: int, momentum_dtype: torch.dtype = torch.float32, masked: bool = False, **settings: Any
) -> Arguments:
    grad, buffer = table(make, width), table(make, width, momentum_dtype)
    if masked:
        grad[1::3], buffer[1::3] = 0, 0
    return {"weight": table(make, width), "grad": grad, "momentum_buffer": buffer, "lr": 0.5, **settings}


# The aligned width is that of an Engram table's rows.
ODD, ALIGNED = {"width": ODD_WIDTH}, {"width": 256}
MASKED: Arguments = ODD | {"masked": True}

CASES = [
    Case("sinkhorn_momentum_update", momentum_inputs, ODD, ALIGNED, mutates=("momentum_buffer",)),
    Case("sinkhorn_step", scaled_inputs, MASKED, ALIGNED, mutates=("row_scale",)),
    Case("sinkhorn_finalize", finalize_inputs, MASKED, ALIGNED),
    Case(
        "sinkhorn_update",
        update_inputs,
        MASKED | {"steps": 3, "weight_decay": 0.1},
        ALIGNED,
        mutates=("weight", "momentum_buffer"),
    ),
]
