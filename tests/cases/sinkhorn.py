import torch
from hypothesis import strategies as st

from tests.cases.case import WIDTHS, Case, Shape

MOMENTUM = {"momentum_dtype": st.sampled_from([torch.float32, torch.bfloat16]), "nesterov": st.booleans()}
EXAMPLE = {"width": 72}
SHAPES = [Shape(4 * 2**20, {"width": 256}, torch.float32), Shape(129280, {"width": 5120}, torch.float32)]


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
    Case.of(
        "sinkhorn_momentum_update",
        st.fixed_dictionaries({"width": WIDTHS, **MOMENTUM}),
        EXAMPLE,
        refused=(("beta1", 1.0), ("beta1", -0.1), ("nesterov", 1)),
        any_rank=("grad",),
        shapes=SHAPES[:1],
        floor=floor(4),
    ),
    Case.of(
        "sinkhorn_step",
        SCALED_SIZES,
        EXAMPLE,
        invariants=columns_hold_the_live_rows,
        refused=(("eps", 0.0),),
        shapes=SHAPES[:1],
        floor=floor(1),
    ),
    Case.of(
        "sinkhorn_finalize",
        SCALED_SIZES,
        EXAMPLE,
        invariants=rows_have_norm_alpha,
        refused=(("alpha", float("inf")), ("out", torch.empty(1))),
        shapes=SHAPES[:1],
        floor=floor(2),
    ),
    Case.of(
        "sinkhorn_update",
        st.fixed_dictionaries({"width": WIDTHS, "masked": st.booleans(), **MOMENTUM, **UPDATE_SETTINGS}),
        EXAMPLE | {"steps": 3},
        refused=(("steps", 4), ("lr", -1.0), ("momentum", 1.0), ("tau", -1.0), ("weight_decay", -1.0)),
        shapes=SHAPES,
        floor=floor(11),
        headline=True,
    ),
]
