import torch
from hypothesis import strategies as st

from tests.cases.case import WIDTHS, Case, Shape

FP8 = torch.float8_e4m3fn
# Exact in every dtype, and low enough to clamp many of the inputs.
LIMITS = st.sampled_from([None, 0, 1.5])
TOKENS, MANY_TOKENS = 32768, 2**19


def limit_bounds_the_output(arguments, outputs):
    assert outputs[0].dtype == (arguments["out_dtype"] or arguments["x"].dtype)
    if arguments["limit"]:
        assert (outputs[0].abs() <= arguments["limit"] ** 2).all()


CASES = [
    Case.of(
        "silu_and_mul",
        st.fixed_dictionaries({"width": WIDTHS, "limit": LIMITS, "out_dtype": st.sampled_from([None, torch.float32])}),
        {"width": 72, "limit": 1.5},
        per_token=("x",),
        invariants=limit_bounds_the_output,
        refused=(("limit", -1.0), ("limit", float("nan")), ("out_dtype", torch.int32), ("out_dtype", FP8)),
        shapes=[Shape(TOKENS, {"width": 4096, "limit": 10.0}), Shape(TOKENS, {"width": 4096})],
        floor=lambda tokens, itemsize, width, **_: (3 * tokens * width * itemsize, 8 * tokens * width * itemsize),
        second_derivative=True,
        many_tokens=MANY_TOKENS,
    ),
    Case.of(
        "scaled_silu_and_mul",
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
        any_rank=("scale",),
        many_tokens=MANY_TOKENS,
    ),
    Case.of(
        "gelu_fast",
        st.fixed_dictionaries({"width": WIDTHS}),
        {"width": 129},
        per_token=("x",),
        shapes=[Shape(TOKENS, {"width": 8192})],
        floor=lambda tokens, itemsize, width: (2 * tokens * width * itemsize, 5 * tokens * width * itemsize),
        any_rank=("x",),
        many_tokens=MANY_TOKENS,
    ),
]
