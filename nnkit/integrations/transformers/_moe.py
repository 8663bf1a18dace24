"""The block around a router and its experts. It is patched to tell the router which tokens are padding."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from nnkit.integrations.transformers._part import Part
from nnkit.integrations.transformers._router import Router
from nnkit.integrations.transformers._v4_tokens import Tokens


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


def real_tokens(mask: Any, length: int) -> Tensor | None:
    """bool [batch, length], from any form in which a model gives its layers the mask. None if it tells nothing."""
    if isinstance(mask, dict):
        mask = mask.get("sliding_attention")
    if isinstance(mask, Tokens):
        return mask.real
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] < length:
        return None
    if mask.ndim == 4:
        # Only padding may not attend to itself.
        own = mask[:, 0, :, -length:].expand(-1, length, -1).diagonal(dim1=1, dim2=2)
        return own if own.dtype == torch.bool else own == 0
    # A longer one is the running count of real tokens.
    return mask != 0 if mask.shape[-1] == length else mask[:, -length - 1 :].diff() > 0
