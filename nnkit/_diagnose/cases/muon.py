"""Cases of Muon. A token is a matrix for `orthogonalize`, and a parameter's row for the passes around it."""

from typing import Any

import torch

from nnkit._diagnose.case import MODEL_WIDTH, ODD_WIDTH, Arguments, Case, Maker
from nnkit.functional.muon import update as eager_update
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS
from nnkit.ops.muon.update import muon_update


def inputs(make: Maker, width: int, height: int, **settings: Any) -> Arguments:
    # Near a singular matrix, one rounding would decide the error. The diagonal keeps even a square one clear of that.
    diagonal = 3 * min(height, width) ** 0.5 * torch.eye(height, width, device=make.device)
    return {"matrices": make.activation(height, width).add_(diagonal), **settings}


def update_inputs(
    make: Maker,
    width: int,
    weight_dtype: torch.dtype | None = None,
    momentum_dtype: torch.dtype = torch.float32,
    **settings: Any,
) -> Arguments:
    own = weight_dtype or make.dtype
    dtypes = {"weight": own, "grad": own, "buffer": momentum_dtype, "direction": make.dtype}
    tensors = {name: make.normal(make.tokens, width, dtype=dtype) for name, dtype in dtypes.items()}
    return tensors | {"factor": 0.8, "nesterov": True, "seed": None} | settings


ODD: Arguments = {"width": ODD_WIDTH, "height": 37, "coefficients": DEEPSEEK_STEPS[-3:]}

CASES = [
    Case("orthogonalize", inputs, ODD, {"width": 256, "height": 384}),
    Case(
        "muon_update",
        update_inputs,
        {"width": ODD_WIDTH, "seed": -(2**40) - 5},
        {"width": MODEL_WIDTH, "weight_dtype": torch.float32},
        mutates=("weight", "buffer", "direction"),
        private=(muon_update, eager_update.muon_update),
        known_as="Muon.passes",
    ),
]
