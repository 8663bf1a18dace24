import torch
from hypothesis import strategies as st

from tests.cases.case import WIDTHS, Case

# Exact in every dtype, and low enough to clamp many of the inputs.
LIMITS = st.sampled_from([None, 0, 1.5])


def limit_bounds_the_output(arguments, outputs):
    assert outputs[0].dtype == (arguments["out_dtype"] or arguments["x"].dtype)
    if arguments["limit"]:
        assert (outputs[0].abs() <= arguments["limit"] ** 2).all()


def inputs(make, width, limit=None, out_dtype=None):
    return {"x": make.activation(2 * width, std=2.0), "limit": limit, "out_dtype": out_dtype}


CASES = [
    Case(
        "silu_and_mul",
        inputs,
        st.fixed_dictionaries({"width": WIDTHS, "limit": LIMITS, "out_dtype": st.sampled_from([None, torch.float32])}),
        {"width": 72, "limit": 1.5},
        per_token=("x",),
        differentiable=("x",),
        invariants=limit_bounds_the_output,
        refused=(("limit", -1.0), ("limit", float("nan")), ("out_dtype", torch.int32)),
    )
]
