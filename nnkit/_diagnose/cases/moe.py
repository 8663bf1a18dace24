"""Cases of routing and the experts."""

from typing import Any

import torch
from torch import Tensor

from nnkit import functional
from nnkit._diagnose.case import ODD_WIDTH, Arguments, Case, Maker
from nnkit.functional.moe.expert_load import expert_load as eager_load
from nnkit.ops.moe.expert_load import expert_load

GROUPED_CHOICE = {"experts": 72, "top_k": 6, "num_groups": 8, "top_groups": 3}
DEEPSEEK_V4 = {"experts": 256, "top_k": 6, "scoring": "sqrtsoftplus", "biased": True}


def score_inputs(make: Maker, experts: int, top_k: int) -> Arguments:
    # Rounding makes ties common.
    return {"scores": make.activation(experts, std=4.0).round(), "top_k": top_k}


def weight_inputs(make: Maker, top_k: int) -> Arguments:
    return {"weights": make.uniform(*make.lead, top_k, low=0.1).to(make.dtype)}


def gate_inputs(
    make: Maker,
    experts: int,
    top_k: int,
    biased: bool = False,
    masked: bool = False,
    decisive: bool = False,
    **settings: Any,
) -> Arguments:
    arguments: Arguments = {"logits": make.activation(experts), "top_k": top_k, "route_scale": 2.5, **settings}
    arguments |= {"bias": make.normal(experts, std=0.1)} if biased else {}
    arguments |= {"mask": make.uniform(*make.lead) < 0.7} if masked else {}
    return arguments | ({"mask": _clear_choices(make, arguments)} if decisive else {})


def _clear_choices(make: Maker, arguments: Arguments) -> Tensor:
    """Which live tokens keep their experts when the bias is nudged. For the others, rounding may choose either way."""
    chosen = functional.moe_topk_gate(**arguments)[1]
    clear = (chosen >= 0).all(-1)
    for nudge in make.normal(4, len(arguments["bias"]), std=3e-5):
        for bias in (arguments["bias"] + nudge, arguments["bias"] - nudge):
            clear &= (functional.moe_topk_gate(**arguments | {"bias": bias})[1] == chosen).all(-1)
    return clear


def routed_indices(tokens: int, experts: int, top_k: int, load: str) -> Tensor:
    """Distinct experts for each token, the same on every device. A "skewed" load draws them by Zipf's law."""
    generator = torch.Generator().manual_seed(0)
    odds = 1.0 / (1 + torch.randperm(experts, generator=generator)) if load == "skewed" else torch.ones(experts)
    return (odds / torch.empty(tokens, experts).exponential_(generator=generator)).topk(top_k).indices


def expert_inputs(
    make: Maker,
    width: int,
    expert_size: int,
    experts: int,
    top_k: int,
    limit: float | None = None,
    load: str | None = None,
) -> Arguments:
    arguments = {
        "x": make.activation(width),
        "gate_up_proj": make.normal(experts, 2 * expert_size, width, dtype=make.dtype, std=width**-0.5),
        "down_proj": make.normal(experts, width, expert_size, dtype=make.dtype, std=expert_size**-0.5),
        # Repeats and both kinds of skipped index occur.
        "indices": make.integers(*make.lead, top_k, low=-1, high=experts + 1),
        "weights": make.uniform(*make.lead, top_k),
        "limit": limit,
    }
    if load:
        arguments["indices"] = routed_indices(make.tokens, experts, top_k, load).view(*make.lead, top_k).to(make.device)
    return arguments


def load_inputs(make: Maker, experts: int, top_k: int) -> Arguments:
    # About one token in eight has a logit that is not finite.
    logits = make.activation(experts).masked_fill_(make.uniform(*make.lead, experts) < 0.125 / experts, torch.inf)
    return {"logits": logits, "indices": make.integers(*make.lead, top_k, low=-1, high=experts)}


CASES = [
    Case(
        "expert_load",
        load_inputs,
        {"experts": 73, "top_k": 5},
        {"experts": 256, "top_k": 8},
        private=(expert_load, eager_load),
        known_as="Router.expert_counts",
    ),
    Case("topk_gate", score_inputs, {"experts": 73, "top_k": 5}, {"experts": 256, "top_k": 8}),
    Case(
        "moe_topk_gate",
        gate_inputs,
        GROUPED_CHOICE | {"scoring": "sigmoid", "biased": True, "masked": True, "decisive": True},
        DEEPSEEK_V4 | {"decisive": True},
        differentiable=("logits",),
    ),
    Case("normalize_weight", weight_inputs, {"top_k": 5}, {"top_k": 8}, differentiable=("weights",)),
    # No limit: the gradient jumps there, and a rounded product may fall on either side.
    Case(
        "moe_experts",
        expert_inputs,
        {"width": ODD_WIDTH, "expert_size": 27, "experts": 3, "top_k": 2},
        {"width": 2048, "expert_size": 256, "experts": 4, "top_k": 2, "load": "skewed"},
        differentiable=("x", "gate_up_proj", "down_proj", "weights"),
    ),
]
