"""Cases of INT4 packing and products."""

import torch
from torch import Tensor

from nnkit._diagnose.case import MODEL_WIDTH, ODD_WIDTH, Arguments, Case, Maker
from nnkit.functional.quant import int4_linear as eager
from nnkit.ops.quant.int4_linear import int4_linear


def packed(make: Maker, *shape: int) -> Tensor:
    return make.integers(*shape, high=256).to(torch.uint8)


def pack_inputs(make: Maker, width: int) -> Arguments:
    return {"x": make.integers(*make.lead, width, low=-8, high=8).to(torch.int8)}


def unpack_inputs(make: Maker, width: int) -> Arguments:
    return {"packed": packed(make, *make.lead, width // 2)}


def gemm_inputs(make: Maker, outputs: int, width: int) -> Arguments:
    return {"a_packed": packed(make, *make.lead, width // 2), "b_packed": packed(make, outputs, width // 2)}


def linear_inputs(
    make: Maker, outputs: int, width: int, group_size: int | None = None, activation_bits: int = 8, bias: bool = True
) -> Arguments:
    return {
        "x": make.activation(width),
        "packed_weight": packed(make, outputs, (width + 1) // 2),
        "scales": make.uniform(-(-width // (group_size or width)), outputs, low=0.1, high=0.3) / width**0.5,
        "bias": make.normal(outputs, dtype=make.dtype) if bias else None,
        "group_size": group_size,
        "activation_bits": activation_bits,
    }


# An odd number of bytes.
ODD, ALIGNED = {"width": ODD_WIDTH + 1}, {"width": MODEL_WIDTH}

CASES = [
    Case("pack_int4", pack_inputs, ODD, ALIGNED, integer=True),
    Case("unpack_int4", unpack_inputs, ODD, ALIGNED, integer=True),
    Case("int4_gemm", gemm_inputs, ODD | {"outputs": 75}, ALIGNED | {"outputs": 1024}, integer=True),
    Case(
        "int4_linear",
        linear_inputs,
        {"outputs": 75, "width": ODD_WIDTH},
        ALIGNED | {"outputs": 1024, "group_size": 128},
        private=(int4_linear, eager.int4_linear),
        known_as="Int4Linear",
    ),
]
