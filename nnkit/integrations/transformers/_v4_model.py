"""V4's base model. It decides whose attention runs a call, and builds no mask for ours."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from nnkit._autograd import needs_grad
from nnkit.integrations.transformers import _v4_cache as caching
from nnkit.integrations.transformers._mhc import as_keywords, layer_defaults
from nnkit.integrations.transformers._moe import real_tokens
from nnkit.integrations.transformers._part import Part, hand_over
from nnkit.integrations.transformers._v4_attention import CACHE, Attention
from nnkit.integrations.transformers._v4_loss import use_chunked_loss
from nnkit.integrations.transformers._v4_tokens import find_tokens

_Original: Any = original.DeepseekV4Model
_DEFAULTS = layer_defaults(_Original)
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


class Model(Part):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # transformers looks up what the `output_*` flags record by the class's full name.
        _CAN_RECORD_REGISTRY.update({str(cls): _Original._can_record_outputs})

    # It answers these from the file that defines the class. Custom code would be saved under other names.
    is_custom_code = _Original.is_custom_code
    _can_set_attn_implementation = _Original._can_set_attn_implementation
    _can_set_experts_implementation = _Original._can_set_experts_implementation

    def _adopt(self, model: nn.Module) -> None:
        for each in model.modules():
            if isinstance(each, original.DeepseekV4ForCausalLM) and each.model is self:
                use_chunked_loss(each)

    # Trainer picks a dataset's columns by the signature.
    @functools.wraps(_Original.forward, assigned=("__doc__",), updated=())
    def forward(self: Any, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        call = as_keywords(_DEFAULTS, args, kwargs)
        inputs = call["inputs_embeds"] if input_ids is None else input_ids
        # Without any, the original says what is missing.
        if inputs is not None:
            call |= self._prepare(inputs, call)
        return super().forward(input_ids=input_ids, **call)  # type: ignore[misc]

    def _prepare(self: Any, inputs: Tensor, call: dict[str, Any]) -> dict[str, Any]:
        """The arguments that make the layers run our attention, or none."""
        mask, position_ids = call["attention_mask"], call["position_ids"]
        if position_ids is None and any(call.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx")):
            raise ValueError("position_ids: expected them to mark packed documents, got only cu_seq_lens_q or seq_idx")
        caching.check_faults(call[CACHE])
        if (reason := _why_not_call(self, inputs, call) or _why_not_model(self)) is not None:
            _leave_to_transformers(self, inputs, call, reason)
            return {}

        if torch.is_grad_enabled():
            for attention in _attentions(self):
                attention._place_loss()
        tokens = find_tokens(inputs, mask, position_ids)
        changes: dict[str, Any] = {"attention_mask": {"sliding_attention": tokens}}
        if position_ids is None and tokens.real is not None and _compresses(self):
            # Entries are rotated to positions that leave padding out.
            changes["position_ids"] = (tokens.real.cumsum(-1) - 1).clamp_min(0)
        return changes


def _attentions(model: Any) -> list[Any]:
    """Looks inside wrappers too."""
    return [each for each in model.layers.modules() if isinstance(each, Attention)]


def _compresses(model: Any) -> bool:
    return any(kind != "sliding_attention" for kind in model.config.layer_types)


def _setting(model: Any, call: dict[str, Any], name: str) -> Any:
    return call.get(name, getattr(model.config, name, None))


def _why_not_call(model: Any, inputs: Tensor, call: dict[str, Any]) -> str | None:
    mask, cache = call["attention_mask"], call[CACHE]
    if cache is not None and type(cache) is not DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    if cache is not None and cache.get_seq_length():
        return "the cache holds earlier tokens"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == inputs.shape[:2]):
        return "attention_mask is not [batch, length]"
    if _setting(model, call, "output_attentions"):
        return "output_attentions is set"
    if _setting(model, call, "is_causal") is False:
        return "is_causal is False"
    will_decode = (cache is not None or call["use_cache"]) and not (model.training and torch.is_grad_enabled())
    if will_decode and mask is not None and not caching.SKIPS_PADDING and _compresses(model) and not mask.all():
        return "this version's cache holds entries of the padding"
    return None


def _why_not_model(model: Any) -> str | None:
    attentions, rope = _attentions(model), model.rotary_emb
    parts = [each for attention in attentions for each in attention.modules() if "compress_rate" in vars(each)]
    if len(attentions) < len(model.layers) or not all(isinstance(each, Part) for each in parts):
        return "some of it is not patched"
    if model.config._attn_implementation not in (None, "eager"):
        return f"attn_implementation is {model.config._attn_implementation!r}"
    if any(each.training and each.attention_dropout for each in attentions):
        return "attention_dropout is not 0"
    for name, kind in rope.rope_type.items():
        # The fused norm's backward undoes the rotation, so that must keep a vector's length.
        if kind not in _FIXED_ROPES or getattr(rope, f"{name}_attention_scaling") != 1:
            return "its rope scales the scores, or changes with the length"
    return None


def _leave_to_transformers(model: Any, inputs: Tensor, call: dict[str, Any], reason: str) -> None:
    """Its attention mixes packed documents and trains no indexer, and neither may go unnoticed."""
    mask, length = call["attention_mask"], inputs.shape[1]
    if call["position_ids"] is not None and length > 1:
        if isinstance(mask, dict):
            real = real_tokens(mask.get("compression", next(iter(mask.values()))), length)
        else:
            real = mask[:, -length:] if isinstance(mask, Tensor) and mask.ndim == 2 else real_tokens(mask, length)
        message = f"position_ids: expected one document in each row where {reason}, got packed ones, which would mix"
        caching.refuse(find_tokens(inputs, real, call["position_ids"]).are_packed(), message)
    if torch.is_grad_enabled() and (model.training or call[CACHE] is None):
        indexers = [each for each in model.modules() if isinstance(each, original.DeepseekV4Indexer)]
        if needs_grad(*(param for each in indexers for param in each.parameters())):
            hand_over(model, f"{reason}, so its attention runs there and the indexer does not learn")
