import torch
from hypothesis import strategies as st

from tests.cases.case import WIDTHS, Case, Shape

MOMENTUM = {"momentum_dtype": st.sampled_from([torch.float32, torch.bfloat16]), "nesterov": st.booleans()}
EXAMPLE = {"width": 72}
SHAPES = [Shape(4 * 2**20, {"width": 256}, torch.float32), Shape(129280, {"width": 5120}, torch.float32)]


def table(make, width, dtype=None):
    return make.normal(make.tokens, width, dtype=dtype or make.dtype)


def momentum_inputs(make, width, momentum_dtype=torch.float32, nesterov=True):
    buffer = table(make, width, momentum_dtype)
    return {"grad": table(make, width), "momentum_buffer": buffer, "beta1": 0.9, "nesterov": nesterov}


def scaled_inputs(make, width, masked=False):
    row_scale = make.uniform(make.tokens, low=0.5, high=2.0)
    if masked:
        row_scale[1::3] = 0
    return {
        "matrix": table(make, width),
        "row_scale": row_scale,
        "col_scale": make.uniform(width, low=0.5, high=2.0),
        "eps": 1e-20,
    }


def update_inputs(make, width, momentum_dtype=torch.float32, masked=False, **settings):
    grad, buffer = table(make, width), table(make, width, momentum_dtype)
    if masked:
        grad[1::3], buffer[1::3] = 0, 0
    return {"weight": table(make, width), "grad": grad, "momentum_buffer": buffer, "lr": 0.5, **settings}


def columns_hold_the_live_rows(arguments, outputs):
    live = (arguments["row_scale"] != 0).sum().float()
    torch.testing.assert_close(outputs[1].sum(), live, rtol=1e-4, atol=0)


def rows_have_norm_alpha(arguments, outputs):
    expected = arguments["alpha"] * (arguments["row_scale"] != 0).float()
    torch.testing.assert_close(outputs[0].norm(dim=1), expected, rtol=1e-5, atol=0)


def floor(tables):
    return lambda tokens, itemsize, width: (tables * tokens * width * itemsize, None)


SCALED_SIZES = st.fixed_dictionaries({"width": WIDTHS, "masked": st.booleans()})
UPDATE_SETTINGS = {"steps": st.sampled_from([1, 3, 11]), "weight_decay": st.sampled_from([0.0, 0.1])}

CASES = [
    Case(
        "sinkhorn_momentum_update",
        momentum_inputs,
        st.fixed_dictionaries({"width": WIDTHS, **MOMENTUM}),
        EXAMPLE,
        mutates=("momentum_buffer",),
        refused=(("beta1", 1.0), ("beta1", -0.1), ("nesterov", 1)),
        shapes=SHAPES[:1],
        floor=floor(4),
    ),
    Case(
        "sinkhorn_step",
        scaled_inputs,
        SCALED_SIZES,
        EXAMPLE,
        mutates=("row_scale",),
        invariants=columns_hold_the_live_rows,
        refused=(("eps", 0.0),),
        shapes=SHAPES[:1],
        floor=floor(1),
    ),
    Case(
        "sinkhorn_finalize",
        lambda make, **sizes: scaled_inputs(make, **sizes) | {"alpha": 3.0},
        SCALED_SIZES,
        EXAMPLE,
        invariants=rows_have_norm_alpha,
        refused=(("alpha", float("inf")), ("out", torch.empty(1))),
        shapes=SHAPES[:1],
        floor=floor(2),
    ),
    Case(
        "sinkhorn_update",
        update_inputs,
        st.fixed_dictionaries({"width": WIDTHS, "masked": st.booleans(), **MOMENTUM, **UPDATE_SETTINGS}),
        EXAMPLE | {"steps": 3},
        mutates=("weight", "momentum_buffer"),
        refused=(("steps", 4), ("lr", -1.0), ("momentum", 1.0), ("tau", -1.0), ("weight_decay", -1.0)),
        shapes=SHAPES,
        floor=floor(11),
    ),
]
