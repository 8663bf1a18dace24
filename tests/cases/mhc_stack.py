import torch
from hypothesis import strategies as st

from nnkit._diagnose.cases.mhc import RECOMPUTE_ARGUMENTS
from tests.cases.case import STREAMS, WIDTHS, Case, Shape
from tests.cases.mhc import BAD_SETTINGS


def recompute_floor(tokens, itemsize, streams, width, layers):
    return (streams + layers * (streams + 2)) * tokens * width * itemsize, None


CASES = [
    Case.of(
        "mhc_stack",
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
        refused=(*BAD_SETTINGS, ("recompute", 0), ("fns", []), ("scales", [None]), ("sublayers", torch.sin)),
    ),
    Case.of(
        "mhc_multilayer_recompute",
        st.fixed_dictionaries(
            {"streams": STREAMS, "width": WIDTHS, "layers": st.integers(1, 2), "last_post": st.booleans()}
        ),
        {"streams": 4, "width": 72},
        per_token=RECOMPUTE_ARGUMENTS,
        refused=(("pre_mixes", []), ("post_mixes", []), ("comb_mixes", []), ("layer_outputs", [None, None])),
        shapes=[Shape(8192, {"streams": 4, "width": width, "layers": 10}) for width in (4096, 7168)],
        floor=recompute_floor,
    ),
]
