import torch
from torch.nn import functional as F

import nnkit
from nnkit import functional
from tests.every_module.cases.case import ModuleCase, mask

VOCABULARY, BIAS = 16, "e_score_correction_bias"
UNGROUPED = {"num_groups": 1, "top_groups": None, "hash_vocab_size": None}
ROUTERS = (
    UNGROUPED | {"hidden_size": 8, "num_experts": 4, "top_k": 2},
    UNGROUPED | {"hidden_size": 8, "num_experts": 4, "top_k": 2, "hash_vocab_size": VOCABULARY},
    UNGROUPED | {"hidden_size": 5, "num_experts": 6, "top_k": 3, "num_groups": 3, "top_groups": 2},
    UNGROUPED | {"hidden_size": 8, "num_experts": 4, "top_k": 1},
)
ROUTING = {"scoring": ["sigmoid", "sqrtsoftplus", "softmax"], "route_scale": [1.5, 1.0], "normalize": [True, False]}
ROUTER = {"values": {BIAS: lambda make, shape: make.normal(*shape, std=0.1)}, "float32": (BIAS,)}
# A low limit clamps about a tenth of the values.
EXPERTS = {"expert_size": [8], "limit": [1.5, None]}


def router_inputs(make, settings):
    return {
        "x": make.activation(settings.hidden_size),
        "mask": mask(make),
        # -1 is an empty slot.
        "indices": make.uniform(*make.lead, settings.num_experts + 1).argsort()[..., : settings.top_k] - 1,
    } | ({"input_ids": make.integers(*make.lead, high=VOCABULARY)} if settings.hash_vocab_size else {})


def route(state, settings, x, prefix, input_ids=None, mask=None, indices=None, nudge=0.0):
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x.to(wide), state[prefix + "weight"].to(wide))
    if indices is None and settings.hash_vocab_size:
        indices = state[prefix + "tid2eid"][input_ids]
    chosen = {name: getattr(settings, name) for name in (*ROUTING, "num_groups", "top_groups")}
    bias = None if settings.hash_vocab_size else state[prefix + BIAS] + nudge
    gated = functional.moe_topk_gate(logits, settings.top_k, bias=bias, mask=mask, indices=indices, **chosen)
    return nnkit.Routing(logits, *gated)


def router_reference(state, settings, x, prefix="", **inputs):
    routing = route(state, settings, x, prefix, **inputs)
    state[prefix + "expert_counts"] += routing.indices[routing.indices >= 0].bincount(minlength=settings.num_experts)
    return routing


def router_is_steady(state, settings, x, prefix="", **inputs):
    """Which tokens keep their experts, in order, when any one score moves by far more than its rounding."""
    nudges = 1e-4 * torch.eye(settings.num_experts, device=x.device)
    chosen = torch.stack([route(state, settings, x, prefix, **inputs, nudge=each).indices for each in nudges])
    return (chosen == chosen[0]).all(0).all(-1)


def experts_inputs(make, settings):
    return {
        "x": make.activation(settings.hidden_size),
        # Repeats and both kinds of skipped index occur.
        "indices": make.integers(*make.lead, 2, low=-1, high=settings.num_experts + 1),
        "weights": make.uniform(*make.lead, 2),
    }


def experts_reference(state, settings, x, indices, weights, prefix=""):
    projections = (state[prefix + "gate_up_proj"], state[prefix + "down_proj"])
    return functional.moe_experts(x, *projections, indices, weights, settings.limit)


def clear_of_the_limit(settings, x, projections):
    """The gradient jumps at the limit, and a rounded product may fall on either side."""
    sizes = F.linear(x, torch.cat([each.flatten(0, -2) for each in projections])).abs()
    return ((sizes - (settings.limit or torch.inf)).abs() > 0.02).all(-1)


def moe_reference(state, settings, x, return_routing=False, **inputs):
    routing = router_reference(state, settings, x, "gate.", **inputs)
    y = experts_reference(state, settings, x, routing.indices, routing.weights, "experts.")
    if settings.shared_experts:
        gate, up, down = (state[f"shared_experts.{name}_proj.weight"] for name in ("gate", "up", "down"))
        assert len(gate) == settings.shared_experts * settings.expert_size
        hidden = functional.silu_and_mul(torch.cat([F.linear(x, gate), F.linear(x, up)], -1), settings.limit)
        y = y + F.linear(hidden, down)
    return (y, routing) if return_routing else y


def moe_is_steady(state, settings, x, return_routing=False, **inputs):
    projections = [tensor for key, tensor in state.items() if "gate_proj" in key or "up_proj" in key]
    return router_is_steady(state, settings, x, "gate.", **inputs) & clear_of_the_limit(settings, x, projections)


MODULES = [
    ModuleCase(
        name="Router",
        sizes=ROUTERS,
        choices=ROUTING,
        changeable=tuple(ROUTING),
        inputs=router_inputs,
        options={"mask": True, "indices": False},
        reference=router_reference,
        steady=router_is_steady,
        tilelang=True,
        **ROUTER,
    ),
    ModuleCase(
        name="Experts",
        sizes=({"hidden_size": 8, "num_experts": 4}, {"hidden_size": 5, "num_experts": 6}),
        choices=EXPERTS,
        changeable=("limit",),
        inputs=experts_inputs,
        differentiable=("x", "weights"),
        reference=experts_reference,
        steady=lambda state, settings, x, **_: clear_of_the_limit(settings, x, [state["gate_up_proj"]]),
        rounds_inside=True,
        tilelang=True,
    ),
    ModuleCase(
        name="MoE",
        sizes=ROUTERS[:3],
        choices=ROUTING | EXPERTS | {"shared_experts": [2, 0]},
        changeable=("route_scale", "limit"),
        inputs=lambda make, settings: router_inputs(make, settings) | {"return_routing": True},
        options={"mask": True, "indices": False, "return_routing": True},
        reference=moe_reference,
        steady=moe_is_steady,
        rounds_inside=True,
        tilelang=True,
        **ROUTER,
    ),
]
