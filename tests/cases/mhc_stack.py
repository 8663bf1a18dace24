import torch
from hypothesis import strategies as st

from tests.cases.case import STREAMS, WIDTHS, Case, Shape
from tests.cases.mhc import BAD_SETTINGS, coefficient_inputs, post_inputs


def stack_inputs(make, streams, width, blocks=3, single_pass=False, recompute=None, iters=20):
    each = [coefficient_inputs(make, streams, width) for _ in range(blocks)]
    return {
        "x": each[0]["x"],
        **{f"{name}s": [block[name] for block in each] for name in ("fn", "scale", "base")},
        "sublayers": [torch.sin] * blocks,
        "sinkhorn_iters": iters,
        "pre": make.uniform(*make.lead, streams) if single_pass else None,
        "recompute": recompute,
    }


def recompute_inputs(make, streams, width, layers=2, last_post=True):
    updates = [post_inputs(make, streams, width) | {"x": None} for _ in range(layers - 1 + last_post)]
    return {
        "x": make.activation(streams, width),
        "pre_mixes": [make.uniform(*make.lead, streams) for _ in range(layers)],
        "layer_outputs": [update["y"] for update in updates],
        "post_mixes": [update["post"] for update in updates],
        # Columns that sum to about 1 keep the streams' size through many layers.
        "comb_mixes": [update["comb"] * (2 / streams) for update in updates],
    }


def recompute_floor(tokens, itemsize, streams, width, layers):
    return (streams + layers * (streams + 2)) * tokens * width * itemsize, None


RECOMPUTE_ARGUMENTS = ("x", "pre_mixes", "layer_outputs", "post_mixes", "comb_mixes")

CASES = [
    Case(
        "mhc_stack",
        stack_inputs,
        st.fixed_dictionaries(
            {
                "streams": st.sampled_from([4, 2, 3]),
                "width": st.sampled_from([72, 3, 129]),
                "blocks": st.integers(2, 3),
                "single_pass": st.booleans(),
                "recompute": st.sampled_from([None, 2, 3]),
                "iters": st.just(3),
            }
        ),
        {"streams": 4, "width": 72, "blocks": 2, "single_pass": True, "recompute": 2, "iters": 3},
        per_token=("x", "pre"),
        differentiable=("x", "fns", "scales", "bases", "pre"),
        refused=(*BAD_SETTINGS, ("recompute", 0), ("fns", []), ("scales", [None]), ("sublayers", torch.sin)),
        tf32=True,
    ),
    Case(
        "mhc_multilayer_recompute",
        recompute_inputs,
        st.fixed_dictionaries(
            {"streams": STREAMS, "width": WIDTHS, "layers": st.integers(1, 2), "last_post": st.booleans()}
        ),
        {"streams": 4, "width": 72},
        per_token=RECOMPUTE_ARGUMENTS,
        differentiable=RECOMPUTE_ARGUMENTS,
        refused=(("pre_mixes", []), ("post_mixes", []), ("comb_mixes", []), ("layer_outputs", [None, None])),
        shapes=[Shape(8192, {"streams": 4, "width": width, "layers": 10}) for width in (4096, 7168)],
        floor=recompute_floor,
    ),
]
