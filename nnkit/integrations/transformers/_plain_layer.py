"""The decoder layer of DeepSeek-V3.2 and GLM-5, which has one residual stream."""

from typing import Any

from torch import Tensor

from nnkit.integrations.transformers._mhc import as_keywords
from nnkit.integrations.transformers._moe import padding_for
from nnkit.integrations.transformers._part import Part
from nnkit.modules._roles import WholeLayer


class PlainLayer(Part, WholeLayer):
    """Patched to tell its router which tokens are padding."""

    _defaults: dict[str, Any]

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs = as_keywords(self._defaults, args, kwargs)
        y, _, *indices = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        x = hidden_states + y
        x = x + self.mlp(self.post_attention_layernorm(x), **padding_for(self.mlp, kwargs["attention_mask"], x))
        return (x, *indices) if indices else x
