import torch
from hypothesis import strategies as st

import nnkit
from tests.cases.case import WIDTHS, Case, Shape

FP8 = torch.float8_e4m3fn
# Exact in every dtype, and low enough to clamp many of the inputs.
LIMITS = st.sampled_from([None, 0, 1.5])
# What float32 arithmetic may move a value by, before it is rounded to a narrow format.
SLACK = 1e-5
TOKENS, MANY_TOKENS = 32768, 2**19


def assert_nearest(rounded, exact, mantissa_bits, smallest_normal):
    """Each value is the format's nearest, or at a rounding boundary the one on its other side."""
    binade = exact.abs().clamp_min(smallest_normal).log2().floor().exp2()
    excess = (rounded.double() - exact).abs() - binade * 2.0 ** -(mantissa_bits + 1) - SLACK * exact.abs()
    assert rounded.shape == exact.shape and (excess <= 0).all(), f"{(~(excess <= 0)).sum()} values are not the nearest"


def assert_rounds_to(rounded, exact, dtype):
    info = torch.finfo(dtype)
    assert rounded.dtype == dtype
    mantissa_bits = round(1 / info.eps).bit_length() - 1
    assert_nearest(rounded, exact.clamp(info.min, info.max), mantissa_bits, info.smallest_normal)


def limit_bounds_the_output(arguments, outputs):
    assert outputs[0].dtype == (arguments["out_dtype"] or arguments["x"].dtype)
    if arguments["limit"]:
        assert (outputs[0].abs() <= arguments["limit"] ** 2).all()


def inputs(make, width, limit=None, out_dtype=None):
    return {"x": make.activation(2 * width, std=2.0), "limit": limit, "out_dtype": out_dtype}


def scaled_inputs(make, width, out_dtype=FP8, number=False):
    # Small enough for some products to saturate FP8.
    scale = 0.03 if number else make.uniform(1, low=0.02, high=0.04)
    return {"x": make.activation(2 * width, std=2.0), "scale": scale, "out_dtype": out_dtype}


def compare_scaled(arguments, outputs):
    exact = nnkit.functional.scaled_silu_and_mul(arguments["x"].double(), arguments["scale"], torch.float64)
    assert_rounds_to(outputs[0], exact, arguments["out_dtype"])


CASES = [
    Case(
        "silu_and_mul",
        inputs,
        st.fixed_dictionaries({"width": WIDTHS, "limit": LIMITS, "out_dtype": st.sampled_from([None, torch.float32])}),
        {"width": 72, "limit": 1.5},
        per_token=("x",),
        differentiable=("x",),
        invariants=limit_bounds_the_output,
        refused=(("limit", -1.0), ("limit", float("nan")), ("out_dtype", torch.int32), ("out_dtype", FP8)),
        shapes=[Shape(TOKENS, {"width": 4096, "limit": 10.0}), Shape(TOKENS, {"width": 4096})],
        floor=lambda tokens, itemsize, width, **_: (3 * tokens * width * itemsize, 8 * tokens * width * itemsize),
        second_derivative=True,
        many_tokens=MANY_TOKENS,
    ),
    Case(
        "scaled_silu_and_mul",
        scaled_inputs,
        st.fixed_dictionaries(
            {
                "width": WIDTHS,
                "out_dtype": st.sampled_from([FP8, torch.bfloat16, torch.float16]),
                "number": st.booleans(),
            }
        ),
        {"width": 72},
        per_token=("x",),
        refused=(
            *(("scale", scale) for scale in (0.0, -1.0, 1e-60, float("inf"), float("nan"), None, True)),
            *(("out_dtype", dtype) for dtype in (None, torch.float8_e5m2, torch.int8)),
        ),
        shapes=[Shape(TOKENS, {"width": 4096})],
        floor=lambda tokens, itemsize, width, out_dtype=FP8, **_: (
            tokens * width * (2 * itemsize + out_dtype.itemsize),
            None,
        ),
        compare=compare_scaled,
        any_rank=("scale",),
        many_tokens=MANY_TOKENS,
    ),
    Case(
        "gelu_fast",
        lambda make, width: {"x": make.activation(width, std=2.0)},
        st.fixed_dictionaries({"width": WIDTHS}),
        {"width": 129},
        per_token=("x",),
        differentiable=("x",),
        shapes=[Shape(TOKENS, {"width": 8192})],
        floor=lambda tokens, itemsize, width: (2 * tokens * width * itemsize, 5 * tokens * width * itemsize),
        any_rank=("x",),
        many_tokens=MANY_TOKENS,
    ),
]
