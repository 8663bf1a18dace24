"""transformers' experts on `moe_experts`: the implementation called "nnkit". And their routers."""

from typing import Any

from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from nnkit import _checks as check
from nnkit import ops
from nnkit._torch import constant_to_compile
from nnkit.functional.moe.experts import product_dtype
from nnkit.functional.moe.moe_topk_gate import check_routing_settings
from nnkit.integrations.transformers._part import Part, hand_over
from nnkit.integrations.transformers._swiglu import why_not_activation, why_not_limit
from nnkit.ops.moe.router_logits import router_logits

# transformers' gates that are act(min(gate, limit))·clip(up, ±limit): the attributes that hold the activation and
# the limit, or None for SiLU and no limit. Others look alike and are not, such as those that clamp after SiLU.
_GATES = {
    "_default_apply_gate": ("act_fn", None),
    "BeamExperts._apply_gate": ("act_fn", None),
    "DeepseekV4Experts._apply_gate": ("act_fn", "limit"),
    "Glm5NextTextExperts._apply_gate": (None, "swiglu_limit"),
    "HYV4Experts._apply_gate": (None, "swiglu_limit"),
    "HYV4VLExperts._apply_gate": (None, "swiglu_limit"),
}
# The flags of `use_experts_implementation`: the value that the kernels need, and what the other one means.
_LAYOUT = {
    "has_gate": (True, "have no gate"),
    "has_bias": (False, "have biases"),
    "is_transposed": (False, "have transposed weights"),
    "is_concatenated": (True, "interleave gate and up"),
    "has_post_expert_norm": (False, "normalise their outputs"),
}
# What a model gets that asks for nothing. "auto" is newer than transformers 5.17.
_DEFAULT = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"


@constant_to_compile
def _known_gate(gate: Any) -> tuple[str | None, str | None] | None:
    return _GATES.get(gate.__qualname__) if gate.__module__.startswith("transformers.") else None


def _gate(module: Any) -> Any:
    return None if "_apply_gate" in module.__dict__ else _known_gate(type(module)._apply_gate)


def _why_not_formula(module: Any) -> str | None:
    faults = [fault for flag, (needed, fault) in _LAYOUT.items() if getattr(module, flag, needed) != needed]
    if faults:
        return f"the experts {', and '.join(faults)}"
    gate = _gate(module)
    if gate is None:
        return "its _apply_gate is not one that nnkit knows to be SwiGLU"
    activation, limit = gate
    if activation and (reason := why_not_activation(getattr(module, activation))):
        return reason
    return why_not_limit(getattr(module, limit)) if limit else None


def _why_not_weight(module: Any) -> str | None:
    for weight in (module.gate_up_proj, module.down_proj):
        if type(weight) not in (Tensor, nn.Parameter):
            return f"the kernels take plain weights, got {type(weight).__name__}"
        if weight.dtype not in check.FLOATS:
            return f"the kernels take no quantised weights, got {weight.dtype}"
    return None


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if reason := _why_not_formula(module) or _why_not_weight(module):
        hand_over(module, reason)
        return ALL_EXPERTS_FUNCTIONS[_DEFAULT](module, hidden_states, top_k_index, top_k_weights)
    gate_up_proj, limit_name = module.gate_up_proj, _gate(module)[1]
    limit = getattr(module, limit_name) if limit_name else None
    # A float32 norm may feed 16-bit experts.
    x = hidden_states.to(product_dtype(gate_up_proj))
    y = ops.moe_experts(x, gate_up_proj, module.down_proj, top_k_index, top_k_weights, limit)
    return y.to(hidden_states.dtype)


def _fp8_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    hand_over(module, "the kernels take no quantised weights")
    return ALL_FP8_EXPERTS_FUNCTIONS[_DEFAULT](module, hidden_states, top_k_index, top_k_weights)


class Experts(Part):
    """Does not ask the config for an implementation: other models may share that."""

    _why_not = staticmethod(_why_not_formula)

    # Not an alias: an instance that keeps its own bound forward, as after offloading, is pickled by this name.
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _forward(self, hidden_states, top_k_index, top_k_weights)


class Router(Part):
    """A subclass says in `_routing(module)` how the original scores, normalises and groups."""

    @classmethod
    def _why_not(cls: Any, module: Any) -> str | None:
        try:
            scale = module.routed_scaling_factor
            check_routing_settings(module.num_experts, module.top_k, route_scale=scale, **cls._routing(module))
        except (TypeError, ValueError) as error:
            return str(error)
        return None

    def _route(self: Any, hidden_states: Tensor, **choice: Any) -> tuple[Tensor, Tensor, Tensor]:
        logits = router_logits(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        scale = self.routed_scaling_factor
        return logits, *ops.moe_topk_gate(logits, self.top_k, route_scale=scale, **self._routing(self), **choice)


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register("nnkit", _forward)
    # Loading accepts the name for FP8 experts too, which then look it up in a registry of their own.
    ALL_FP8_EXPERTS_FUNCTIONS.register("nnkit", _fp8_forward)
