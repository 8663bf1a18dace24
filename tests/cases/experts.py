from hypothesis import strategies as st

from nnkit._diagnose.cases.moe import routed_indices
from tests.cases.activation import LIMITS
from tests.cases.case import WIDTHS, Case, Shape


def floor(tokens, itemsize, width, expert_size, experts, top_k, load):
    """The chosen experts' matrices, read once a direction, and every expert's gradient. Only few tokens near it."""
    chosen, matrices = len(routed_indices(tokens, experts, top_k, load).unique()), 3 * width * expert_size
    forward = chosen * matrices + 2 * tokens * width
    return itemsize * forward, itemsize * (2 * forward + experts * matrices + tokens * width)


MODELS = [
    {"width": 2048, "expert_size": 768, "experts": 128, "top_k": 8},
    {"width": 4096, "expert_size": 2048, "experts": 64, "top_k": 6},
]


def unrouted_tokens_give_zero(arguments, outputs):
    skipped = (arguments["indices"] < 0) | (arguments["indices"] >= len(arguments["down_proj"]))
    assert (outputs[0][skipped.all(-1)] == 0).all()


CASES = [
    Case.of(
        "moe_experts",
        st.fixed_dictionaries(
            {
                "width": WIDTHS,
                "expert_size": st.sampled_from([1, 5, 24]),
                "experts": st.sampled_from([1, 3, 8]),
                "top_k": st.integers(1, 4),
                "limit": LIMITS,
            }
        ),
        {"width": 72, "expert_size": 24, "experts": 3, "top_k": 2, "limit": 1.5},
        per_token=("x", "indices", "weights"),
        invariants=unrouted_tokens_give_zero,
        refused=(("limit", -1.0),),
        follows_autocast=True,
        batch_independent=False,
        shapes=[
            Shape(tokens, sizes | {"load": load})
            for tokens, load in ((16384, "uniform"), (16384, "skewed"), (8, "uniform"))
            for sizes in MODELS
        ],
        # The float64 truth of all 128 experts would take tens of GB.
        wide_sizes={"expert_size": 768, "experts": 8, "top_k": 4},
        floor=floor,
    ),
]
