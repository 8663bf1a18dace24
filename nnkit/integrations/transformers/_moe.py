"""The block around a router and its experts. It is patched to tell the router which tokens are padding."""

import inspect
from typing import Any

from torch import Tensor, nn

from nnkit.integrations.transformers._documents import real_tokens
from nnkit.integrations.transformers._part import Part
from nnkit.integrations.transformers._router import Router


class MoE(Part):
    def forward(self: Any, hidden_states: Tensor, input_ids: Tensor | None = None, **padding: Tensor) -> Tensor:
        ids = [input_ids] if getattr(self, "is_hash", False) else []
        if padding and not _takes_padding(self.gate, Router):
            padding = {}
        _, weights, indices = self.gate(hidden_states, *ids, **padding)
        routed = self.experts(hidden_states.flatten(0, -2), indices, weights)
        return routed.view(hidden_states.shape) + self.shared_experts(hidden_states)


def padding_for(mlp: nn.Module, mask: Any, x: Tensor) -> dict[str, Tensor]:
    """The keywords for a layer's `mlp`, given the layer's attention mask and its input x [batch, length, ...]."""
    real = real_tokens(mask, x.shape[1]) if mlp.training and _takes_padding(mlp, MoE) else None
    return {} if real is None else {"real": real.expand(x.shape[:2])}


def _takes_padding(module: nn.Module, kind: type) -> bool:
    """Adapters and checkpointing wrap a part, and pass its keywords on. Other wrappers take only the original's."""
    if isinstance(module, kind) and "forward" not in module.__dict__:
        return True
    parameters = inspect.signature(module.forward).parameters.values()
    has_room = any(each.name == "real" or each.kind is each.VAR_KEYWORD for each in parameters)
    return has_room and any(isinstance(each, kind) for each in module.modules())
