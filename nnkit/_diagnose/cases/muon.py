"""The case of `orthogonalize`. Each token is a matrix."""

from typing import Any

import torch

from nnkit._diagnose.case import ODD_WIDTH, Arguments, Case, Maker
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS


def inputs(make: Maker, width: int, height: int, **settings: Any) -> Arguments:
    # Near a singular matrix, one rounding would decide the error. The diagonal keeps even a square one clear of that.
    diagonal = 3 * min(height, width) ** 0.5 * torch.eye(height, width, device=make.device)
    return {"matrices": make.activation(height, width).add_(diagonal), **settings}


ODD: Arguments = {"width": ODD_WIDTH, "height": 37, "coefficients": DEEPSEEK_STEPS[-3:]}

CASES = [Case("orthogonalize", inputs, ODD, {"width": 256, "height": 384})]
