"""Cases of FP8, MXFP8 and MXFP4 quantisation, whose results are judged as codes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nnkit import functional
from nnkit._checks import FP8
from nnkit._diagnose.accuracy import SLACK, Deviation, exceptions, expectation, nearest, of_form, rounds_to
from nnkit._diagnose.case import MODEL_WIDTH, Arguments, Case, Maker

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def whole_groups(width: int, group_size: int) -> int:
    """The generic suites choose widths freely."""
    return -(-width // group_size) * group_size


def inputs(make: Maker, width: int, group_size: int, fmt: str, scale_layout: str = "row", halves: int = 1) -> Arguments:
    x = make.activation(halves * whole_groups(width, group_size), std=2.0)
    return {"x": x, "group_size": group_size, "fmt": fmt, "scale_layout": scale_layout}


def gated_inputs(make: Maker, limit: float | None = None, **sizes: Any) -> Arguments:
    return inputs(make, **sizes, halves=2) | {"limit": limit}


def quantized_inputs(make: Maker, width: int, group_size: int, fmt: str, scale_layout: str = "row") -> Arguments:
    width = whole_groups(width, group_size)
    shape = (*make.lead, width // group_size)
    if fmt == "mxfp4":
        data = torch.empty(*make.lead, width // 2, dtype=torch.uint8, device=make.device)
        data.random_(generator=make.generator)
    else:
        data = make.activation(width, std=30.0).to(FP8)
    scales = make.uniform(*shape, low=0.01) if fmt == "fp8" else make.integers(*shape, low=120, high=134).byte()
    if scale_layout == "column":
        scales = scales.movedim(-1, 0).clone(memory_format=torch.contiguous_format).movedim(0, -1)
    return {"data": data, "scales": scales, "out_dtype": make.dtype}


def decode(data: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales as float64 values, by a table and a power."""
    factors = (scales.double() - 127).exp2() if scales.dtype == torch.uint8 else scales.double()
    if data.dtype == FP8:
        return data.double(), factors
    codes = torch.stack([data % 16, data // 16], -1).flatten(-2).long()
    return torch.tensor(E2M1, dtype=torch.float64, device=data.device)[codes], factors


def quantizes(data: Tensor, scales: Tensor, exact: Tensor, group_size: int, fmt: str) -> list[Deviation]:
    """The scales follow from the exact values [..., d], and the codes from those and the scales."""
    (*lead, width), fp8 = exact.shape, fmt != "mxfp4"
    groups = exact.unflatten(-1, (width // group_size, group_size))
    amax = groups.abs().amax(-1).clamp_min(1e-10)
    forms = [
        of_form("data", data, (*lead, width if fp8 else width // 2), FP8 if fp8 else torch.uint8),
        of_form("scales", scales, amax.shape, torch.float32 if fmt == "fp8" else torch.uint8),
    ]
    if not all(form.ok for form in forms):
        return forms
    values, factors = decode(data, scales)
    scaled = (groups / factors.unsqueeze(-1)).flatten(-2)
    top = 448 if fp8 else 6
    if fmt == "fp8":
        fitting = factors.isclose(amax / top, rtol=SLACK, atol=0)
    else:
        fitting = (amax / factors > top / 2 * (1 - SLACK)) & (amax / factors < top * (1 + SLACK))
    codes = rounds_to("data", data, scaled, FP8) if fp8 else nearest("data", values, scaled, 1, 1.0)
    return [exceptions("scales, wrong elements", fitting), codes]


def compare_quantized(arguments: Arguments, outputs: list[Tensor]) -> Iterator[Deviation]:
    (data, scales), exact = outputs, arguments["x"].double()
    if "limit" in arguments:
        exact = functional.silu_and_mul(exact, arguments["limit"])
    yield from quantizes(data, scales, exact, arguments["group_size"], arguments["fmt"])
    as_stored = scales.movedim(-1, 0) if arguments["scale_layout"] == "column" else scales
    yield expectation("contiguous data and scales", (data.is_contiguous(), as_stored.is_contiguous()), (True, True))


def compare_dequantized(arguments: Arguments, outputs: list[Tensor]) -> Iterator[Deviation]:
    values, factors = decode(arguments["data"], arguments["scales"])
    exact = values * factors.repeat_interleave(values.shape[-1] // factors.shape[-1], -1)
    expected = exact.float().to(arguments["out_dtype"])
    form = of_form("output", outputs[0], expected.shape, expected.dtype)
    yield exceptions("output, unequal elements", outputs[0] == expected) if form.ok else form


ODD: Arguments = {"width": 35 * 32, "group_size": 32, "fmt": "mxfp4"}
ALIGNED: Arguments = {"width": MODEL_WIDTH, "group_size": 128, "fmt": "fp8", "scale_layout": "column"}

CASES = [
    Case("silu_and_mul_quant", gated_inputs, ODD | {"limit": 1.5}, ALIGNED, compare=compare_quantized),
    Case("quantize", inputs, ODD, ALIGNED, compare=compare_quantized),
    Case("dequantize", quantized_inputs, ODD, ALIGNED, compare=compare_dequantized),
]
