"""transformers' experts on `moe_experts`: the implementation called "nnkit"."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from nnkit import _checks as check
from nnkit import ops
from nnkit._precision import product_dtype
from nnkit._torch import constant_to_compile
from nnkit.integrations.transformers._part import Part, hand_over
from nnkit.integrations.transformers._swiglu import why_not_activation, why_not_limit
from nnkit.modules._roles import LikeExperts


class _Gate(NamedTuple):
    """The attributes that hold a gate's activation and its limit, or None for SiLU and no limit."""

    activation: str | None
    limit: str | None
    # A clamp after the activation is another formula, so such a gate is ours only while its limit is None.
    clamps_after: bool = False


# transformers' gates that are act(min(gate, limit))·clip(up, ±limit). Others look alike and are not.
_GATES = {
    "_default_apply_gate": _Gate("act_fn", None),
    "BailingHybridExperts._apply_gate": _Gate("act_fn", "limit", clamps_after=True),
    "BeamExperts._apply_gate": _Gate("act_fn", None),
    "DeepseekV4Experts._apply_gate": _Gate("act_fn", "limit"),
    "Glm5NextTextExperts._apply_gate": _Gate(None, "swiglu_limit"),
    "HYV4Experts._apply_gate": _Gate(None, "swiglu_limit"),
    "HYV4VLExperts._apply_gate": _Gate(None, "swiglu_limit"),
    "Step3p7Experts._apply_gate": _Gate("act_fn", "limit", clamps_after=True),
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
def _name_of(gate: Any) -> str:
    return gate.__qualname__ if gate.__module__.startswith("transformers.") else ""


def _gate(module: Any) -> Any:
    return None if "_apply_gate" in module.__dict__ else _GATES.get(_name_of(type(module)._apply_gate))


def _limit(module: Any) -> Any:
    name = _gate(module).limit
    return getattr(module, name) if name else None


def _why_not_formula(module: Any) -> str | None:
    faults = [fault for flag, (needed, fault) in _LAYOUT.items() if getattr(module, flag, needed) != needed]
    if faults:
        return f"the experts {', and '.join(faults)}"
    gate = _gate(module)
    if gate is None:
        return "its _apply_gate is not one that nnkit knows to be SwiGLU"
    if gate.activation and (reason := why_not_activation(getattr(module, gate.activation))):
        return reason
    if gate.clamps_after:
        return None if _limit(module) is None else "the experts clamp after their activation, and the kernels before it"
    return why_not_limit(_limit(module)) if gate.limit else None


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
    # A float32 norm may feed 16-bit experts.
    x = hidden_states.to(product_dtype(module.gate_up_proj))
    y = ops.moe_experts(x, module.gate_up_proj, module.down_proj, top_k_index, top_k_weights, _limit(module))
    return y.to(hidden_states.dtype)


def _fp8_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    hand_over(module, "the kernels take no quantised weights")
    return ALL_FP8_EXPERTS_FUNCTIONS[_DEFAULT](module, hidden_states, top_k_index, top_k_weights)


class Experts(Part, LikeExperts):
    """Does not ask the config for an implementation: other models may share that."""

    _why_not = staticmethod(_why_not_formula)
    _limit = _limit

    # Not an alias: an instance that keeps its own bound forward, as after offloading, is pickled by this name.
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _forward(self, hidden_states, top_k_index, top_k_weights)


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register("nnkit", _forward)
    # Loading accepts the name for FP8 experts too, which then look it up in a registry of their own.
    ALL_FP8_EXPERTS_FUNCTIONS.register("nnkit", _fp8_forward)
