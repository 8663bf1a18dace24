"""Cases of the activations."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnkit import functional
from nnkit._checks import FP8
from nnkit._diagnose.accuracy import Deviation, rounds_to
from nnkit._diagnose.case import MODEL_WIDTH, ODD_WIDTH, Arguments, Case, Maker


def swiglu_inputs(
    make: Maker, width: int, limit: float | None = None, out_dtype: torch.dtype | None = None
) -> Arguments:
    return {"x": make.activation(2 * width, std=2.0), "limit": limit, "out_dtype": out_dtype}


def scaled_inputs(make: Maker, width: int, out_dtype: torch.dtype = FP8, number: bool = False) -> Arguments:
    # Small enough for some products to saturate FP8.
    scale = 0.03 if number else make.uniform(1, low=0.02, high=0.04)
    return {"x": make.activation(2 * width, std=2.0), "scale": scale, "out_dtype": out_dtype}


def gelu_inputs(make: Maker, width: int) -> Arguments:
    return {"x": make.activation(width, std=2.0)}


def compare_scaled(arguments: Arguments, outputs: list[Tensor]) -> Iterator[Deviation]:
    exact = functional.scaled_silu_and_mul(arguments["x"].double(), arguments["scale"], torch.float64)
    yield rounds_to("output", outputs[0], exact, arguments["out_dtype"])


ODD, ALIGNED = {"width": ODD_WIDTH}, {"width": MODEL_WIDTH}

CASES = [
    Case("silu_and_mul", swiglu_inputs, ODD | {"limit": 1.5}, ALIGNED, differentiable=("x",)),
    Case("scaled_silu_and_mul", scaled_inputs, ODD, ALIGNED, compare=compare_scaled),
    Case("gelu_fast", gelu_inputs, ODD, ALIGNED, differentiable=("x",)),
]
