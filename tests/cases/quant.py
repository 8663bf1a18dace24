import functools

import torch
from hypothesis import strategies as st

import nnkit
from tests.cases.activation import FP8, LIMITS, MANY_TOKENS, SLACK, TOKENS, assert_nearest, assert_rounds_to
from tests.cases.case import Case, Shape

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
SIZES = {
    "width": st.sampled_from([32, 96, 320, 1152]),
    "group_size": st.sampled_from([32, 64, 128]),
    "fmt": st.sampled_from(["fp8", "mxfp4"]),
    "scale_layout": st.sampled_from(["row", "column"]),
}
REFUSED = (
    *(("group_size", size) for size in (0, 16, 96, 256, 64.0, None)),
    # One of the sizes on offer, but not a divisor of the examples' width.
    ("group_size", 128),
    ("fmt", "int4"),
    ("scale_layout", "swizzled"),
)


def whole_groups(width, group_size):
    """The generic suites choose widths freely."""
    return -(-width // group_size) * group_size


def decode(data, scales):
    """Codes and scales as float64 values, by a table and a power."""
    if data.dtype == FP8:
        return data.double(), scales.double()
    codes = torch.stack([data % 16, data // 16], -1).flatten(-2).long()
    return torch.tensor(E2M1, dtype=torch.float64, device=data.device)[codes], (scales.double() - 127).exp2()


def assert_quantizes(data, scales, exact, group_size, fmt):
    """The scales follow from the exact values [..., d], and the codes from those and the scales."""
    groups = exact.unflatten(-1, (exact.shape[-1] // group_size, group_size))
    amax = groups.abs().amax(-1).clamp_min(1e-10)
    assert (data.dtype, scales.dtype) == ((FP8, torch.float32) if fmt == "fp8" else (torch.uint8, torch.uint8))
    values, factors = decode(data, scales)
    assert factors.shape == amax.shape
    scaled = (groups / factors.unsqueeze(-1)).flatten(-2)
    if fmt == "fp8":
        torch.testing.assert_close(factors, amax / 448, rtol=SLACK, atol=0)
        assert_rounds_to(data, scaled, FP8)
    else:
        assert ((amax / factors > 3 * (1 - SLACK)) & (amax / factors < 6 * (1 + SLACK))).all()
        assert_nearest(values, scaled, 1, 1.0)


def compare_quantized(arguments, outputs):
    (data, scales), exact = outputs, arguments["x"].double()
    if "limit" in arguments:
        exact = nnkit.functional.silu_and_mul(exact, arguments["limit"])
    assert_quantizes(data, scales, exact, arguments["group_size"], arguments["fmt"])
    assert data.is_contiguous()
    assert (scales.movedim(-1, 0) if arguments["scale_layout"] == "column" else scales).is_contiguous()


def compare_dequantized(arguments, outputs):
    values, factors = decode(arguments["data"], arguments["scales"])
    exact = values * factors.repeat_interleave(values.shape[-1] // factors.shape[-1], -1)
    torch.testing.assert_close(outputs[0], exact.float().to(arguments["out_dtype"]), rtol=0, atol=0)


def inputs(make, width, group_size, fmt, scale_layout="row", halves=1):
    x = make.activation(halves * whole_groups(width, group_size), std=2.0)
    return {"x": x, "group_size": group_size, "fmt": fmt, "scale_layout": scale_layout}


def gated_inputs(make, limit=None, **sizes):
    return inputs(make, **sizes, halves=2) | {"limit": limit}


def quantized_inputs(make, width, group_size, fmt, scale_layout="row"):
    width = whole_groups(width, group_size)
    shape = (*make.lead, width // group_size)
    if fmt == "fp8":
        data, scales = make.activation(width, std=30.0).to(FP8), make.uniform(*shape, low=0.01)
    else:
        data = torch.empty(*make.lead, width // 2, dtype=torch.uint8, device=make.device)
        data, scales = data.random_(generator=make.generator), make.integers(*shape, low=120, high=134).byte()
    if scale_layout == "column":
        scales = scales.movedim(-1, 0).clone(memory_format=torch.contiguous_format).movedim(0, -1)
    return {"data": data, "scales": scales, "out_dtype": make.dtype}


def floor(tokens, itemsize, width, group_size, fmt, halves=1, **_):
    quantized = width + 4 * width // group_size if fmt == "fp8" else width // 2 + width // group_size
    return tokens * (halves * width * itemsize + quantized), None


def shapes(width):
    formats = ((128, "fp8"), (32, "mxfp4"))
    return [Shape(TOKENS, {"width": width, "group_size": size, "fmt": fmt}) for size, fmt in formats]


case = functools.partial(Case, many_tokens=MANY_TOKENS)
FP8_SHAPE, MXFP4_SHAPE = shapes(4096)

CASES = [
    case(
        "silu_and_mul_quant",
        gated_inputs,
        st.fixed_dictionaries(SIZES | {"limit": LIMITS}),
        {"width": 192, "group_size": 64, "fmt": "fp8", "limit": 1.5, "scale_layout": "column"},
        per_token=("x",),
        refused=(*REFUSED, ("limit", -1.0)),
        shapes=[FP8_SHAPE, Shape(TOKENS, FP8_SHAPE.sizes | {"limit": 10.0}), MXFP4_SHAPE],
        floor=functools.partial(floor, halves=2),
        compare=compare_quantized,
    ),
    case(
        "quantize",
        inputs,
        st.fixed_dictionaries(SIZES),
        {"width": 96, "group_size": 32, "fmt": "mxfp4"},
        per_token=("x",),
        refused=REFUSED,
        shapes=shapes(8192),
        floor=floor,
        compare=compare_quantized,
    ),
    case(
        "dequantize",
        quantized_inputs,
        st.fixed_dictionaries(SIZES),
        {"width": 96, "group_size": 32, "fmt": "mxfp4"},
        per_token=("data", "scales"),
        refused=(("out_dtype", None), ("out_dtype", FP8)),
        shapes=shapes(8192),
        floor=floor,
        compare=compare_dequantized,
    ),
]
