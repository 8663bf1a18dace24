"""The decoder layer of DeepSeek-V3.2 and GLM-5, which has one residual stream."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from nnkit.integrations.transformers._latent_attention import LatentAttention
from nnkit.integrations.transformers._mhc import as_keywords
from nnkit.integrations.transformers._moe import padding_for
from nnkit.integrations.transformers._part import Part, cache_in


class PlainLayer(Part):
    """Patched to tell its router which tokens are padding."""

    _defaults: dict[str, Any]
    # Whether its model builds a length-by-length mask, as in older versions of transformers.
    _gets_square_mask: bool

    def _adopt(self, model: nn.Module) -> None:
        for each in model.modules() if self._gets_square_mask else ():
            # A hook, because transformers knows a model by its class when it records outputs or saves.
            if isinstance(each, PreTrainedModel) and self in list(getattr(each, "layers", ()))[:1]:
                each.register_forward_pre_hook(_spare_the_mask, with_kwargs=True)

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs = as_keywords(self._defaults, args, kwargs)
        y, _, *indices = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        x = hidden_states + y
        x = x + self.mlp(self.post_attention_layernorm(x), **padding_for(self.mlp, kwargs["attention_mask"], x))
        return (x, *indices) if indices else x


def _spare_the_mask(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """A model hands a dict's masks to its layers as they are. Pickles name this function, so it cannot move."""
    mask, cache = kwargs.get("attention_mask"), cache_in(kwargs)
    is_causal = kwargs.get("is_causal", getattr(model.config, "is_causal", True))
    if len(args) > 1 or is_causal is False or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        return None
    if not all(isinstance(each.self_attn, LatentAttention) and each.self_attn._takes(cache) for each in model.layers):
        return None
    real = None if mask is None else mask.bool()
    return args, {**kwargs, "attention_mask": dict.fromkeys(model.config.layer_types, real)}
