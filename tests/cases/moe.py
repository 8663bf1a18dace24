import torch
from hypothesis import strategies as st

from nnkit._diagnose.cases.moe import DEEPSEEK_V4, GROUPED_CHOICE, routed_indices
from tests.cases.activation import LIMITS
from tests.cases.case import WIDTHS, Case, Shape, Variant

CHOICES = [{"experts": experts, "top_k": top_k} for experts, top_k in [(1, 1), (5, 5), (8, 2), (72, 6), (256, 8)]]
DEEPSEEK_V3 = {"experts": 256, "top_k": 8, "scoring": "sigmoid", "biased": True, "num_groups": 8, "top_groups": 4}
GATE_SETTINGS = st.fixed_dictionaries(
    {
        "scoring": st.sampled_from(["sqrtsoftplus", "sigmoid", "softmax"]),
        "normalize": st.booleans(),
        "biased": st.booleans(),
        "masked": st.booleans(),
    }
)


def best_first_and_lowest_index_first(arguments, outputs):
    scores, indices = arguments["scores"], outputs[0]
    chosen, position = scores.gather(-1, indices).unsqueeze(-1), torch.arange(scores.shape[-1], device=scores.device)
    ahead = (scores.unsqueeze(-2) > chosen) | ((scores.unsqueeze(-2) == chosen) & (position < indices.unsqueeze(-1)))
    assert (ahead.sum(-1) == position[: arguments["top_k"]]).all()


def sums_to(total, weights):
    sums = weights.double().sum(-1)
    torch.testing.assert_close(sums, torch.full_like(sums, total), rtol=4 * torch.finfo(weights.dtype).eps, atol=0)


def gate_floor(tokens, itemsize, experts, top_k, **_):
    """Backward reads the weights' gradient, the indices and the chosen logits, and writes every logit's gradient."""
    forward = tokens * (experts * itemsize + 12 * top_k)
    return forward, 2 * forward + tokens * top_k * itemsize


def live_tokens_get_distinct_experts(arguments, outputs):
    weights, indices = outputs
    assert (weights.dtype, indices.dtype) == (torch.float32, torch.int64)
    live = arguments.get("mask", torch.ones_like(indices[..., 0], dtype=torch.bool))
    assert (indices[~live] == -1).all() and (weights[~live] == 0).all()
    assert (indices[live] >= 0).all() and (indices[live].sort().values.diff() > 0).all()
    if arguments.get("normalize", True):
        sums_to(arguments["route_scale"], weights[live])


def experts_floor(tokens, itemsize, width, expert_size, experts, top_k, load):
    """The chosen experts' matrices, read once a direction, and every expert's gradient. Only few tokens near it."""
    chosen, matrices = len(routed_indices(tokens, experts, top_k, load).unique()), 3 * width * expert_size
    forward = chosen * matrices + 2 * tokens * width
    return itemsize * forward, itemsize * (2 * forward + experts * matrices + tokens * width)


def experts_operations(tokens, width, expert_size, top_k, **_):
    forward = 6 * tokens * top_k * width * expert_size
    return forward, 3 * forward


# Inputs to compile with are drawn on the CPU, so the experts are few.
FEW_EXPERTS = {"experts": 2, "load": None}
MODELS = [
    {"width": 2048, "expert_size": 768, "experts": 128, "top_k": 8},
    {"width": 4096, "expert_size": 2048, "experts": 64, "top_k": 6},
]
MANY_EXPERTS = {"width": 2048, "expert_size": 512, "experts": 256, "top_k": 8}


def unrouted_tokens_give_zero(arguments, outputs):
    skipped = (arguments["indices"] < 0) | (arguments["indices"] >= len(arguments["down_proj"]))
    assert (outputs[0][skipped.all(-1)] == 0).all()


CASES = [
    Case.of(
        "topk_gate",
        st.sampled_from(CHOICES),
        {"experts": 72, "top_k": 6},
        per_token=("scores",),
        invariants=best_first_and_lowest_index_first,
        refused=(("top_k", 0), ("top_k", 73), ("top_k", 2.0)),
        shapes=[Shape(8192, {"experts": 256, "top_k": 8}, torch.float32)],
        floor=lambda tokens, itemsize, experts, top_k: (tokens * (experts * itemsize + 8 * top_k), None),
    ),
    Case.of(
        "expert_load",
        st.sampled_from(CHOICES),
        {"experts": 72, "top_k": 6},
        shapes=[Shape(8192, {"experts": 256, "top_k": 8}, torch.float32)],
        floor=lambda tokens, itemsize, experts, top_k: (tokens * (experts * itemsize + 8 * top_k), None),
    ),
    Case.of(
        "normalize_weight",
        st.fixed_dictionaries({"top_k": st.sampled_from([1, 2, 6, 16])}),
        {"top_k": 6},
        per_token=("weights",),
        invariants=lambda arguments, outputs: sums_to(1.0, outputs[0]),
        shapes=[Shape(8192, {"top_k": 8}, torch.float32)],
        floor=lambda tokens, itemsize, top_k: (2 * tokens * top_k * itemsize, 5 * tokens * top_k * itemsize),
    ),
    Case.of(
        "moe_topk_gate",
        st.builds(dict.__or__, st.sampled_from([*CHOICES, GROUPED_CHOICE]), GATE_SETTINGS),
        GROUPED_CHOICE | {"biased": True, "masked": True},
        per_token=("logits", "mask"),
        invariants=live_tokens_get_distinct_experts,
        refused=(
            ("top_k", 73),
            ("scoring", "relu"),
            ("route_scale", 0.0),
            ("normalize", None),
            ("num_groups", 5),
            ("num_groups", 72),
            ("top_groups", 9),
            ("top_groups", None),
        ),
        shapes=[Shape(8192, sizes, torch.float32) for sizes in (DEEPSEEK_V4, DEEPSEEK_V3)],
        floor=gate_floor,
    ),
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
            *(Shape(16384, sizes | {"load": load}) for load in ("uniform", "skewed") for sizes in MODELS),
            Shape(16384, MANY_EXPERTS | {"load": "skewed"}),
            *(Shape(tokens, sizes | {"load": "uniform"}) for tokens in (1, 8, 64) for sizes in MODELS),
        ],
        # The float64 truth of all 128 experts would take tens of GB.
        wide_sizes={"expert_size": 768, "experts": 8, "top_k": 4},
        variants=[
            Variant(sizes=FEW_EXPERTS),
            Variant("float32", FEW_EXPERTS | {"limit": 10.0}, torch.float32),
            Variant("float16", FEW_EXPERTS, torch.float16, slow=True),
        ],
        # Few tokens and many have kernels of their own.
        token_classes=(48, 96),
        floor=experts_floor,
        operations=experts_operations,
        # The definition is custom ops, which leave a compiler little to do.
        time_compiled=False,
    ),
]
