from hypothesis import strategies as st

from tests.cases.activation import LIMITS
from tests.cases.case import WIDTHS, Case


def expert_inputs(make, width, expert_size, experts, top_k, limit=None):
    return {
        "x": make.activation(width),
        "gate_up_proj": make.normal(experts, 2 * expert_size, width, dtype=make.dtype, std=width**-0.5),
        "down_proj": make.normal(experts, width, expert_size, dtype=make.dtype, std=expert_size**-0.5),
        # Repeats and both kinds of skipped index occur.
        "indices": make.integers(*make.lead, top_k, low=-1, high=experts + 1),
        "weights": make.uniform(*make.lead, top_k),
        "limit": limit,
    }


def unrouted_tokens_give_zero(arguments, outputs):
    skipped = (arguments["indices"] < 0) | (arguments["indices"] >= len(arguments["down_proj"]))
    assert (outputs[0][skipped.all(-1)] == 0).all()


CASES = [
    Case(
        "moe_experts",
        expert_inputs,
        st.fixed_dictionaries(
            {
                "width": WIDTHS,
                "expert_size": st.sampled_from([1, 5, 24]),
                "experts": st.sampled_from([1, 3, 8]),
                "top_k": st.integers(1, 4),
                "limit": LIMITS,
            }
        ),
        {"width": 72, "expert_size": 24, "experts": 8, "top_k": 2, "limit": 1.5},
        per_token=("x", "indices", "weights"),
        differentiable=("x", "gate_up_proj", "down_proj", "weights"),
        invariants=unrouted_tokens_give_zero,
        refused=(("limit", -1.0),),
        follows_autocast=True,
    ),
]
