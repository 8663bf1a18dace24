"""V4's base model. It decides whose attention runs a call, and builds no mask for ours."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original

from nnkit.backend import _warn_once
from nnkit.integrations.transformers._documents import are_packed, number_tokens
from nnkit.integrations.transformers._guards import refuse_packed
from nnkit.integrations.transformers._learning import stop_learning
from nnkit.integrations.transformers._model import Model
from nnkit.integrations.transformers._part import Part, cache_in
from nnkit.integrations.transformers._v4_cache import SKIPS_PADDING
from nnkit.integrations.transformers._v4_loss import use_chunked_loss
from nnkit.integrations.transformers._v4_tokens import order_tokens

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_COMPRESSES_PADDING = (
    "This version of transformers compresses padding into the entries that DeepSeek-V4 caches, so padding changes "
    "the logits after it. Pass use_cache=False, give each prompt its own call, or upgrade transformers"
)


class CompressingModel(Model):
    def _adopt(self, model: nn.Module) -> None:
        for each in model.modules():
            if isinstance(each, original.DeepseekV4ForCausalLM) and each.model is self:
                use_chunked_loss(each)

    def _prepare(self: Any, inputs: Tensor, call: dict[str, Any]) -> dict[str, Any]:
        mask = call["attention_mask"]
        if (reason := _why_not_call(self, inputs, call) or _why_not_model(self)) is None:
            numbers = number_tokens(inputs, call)
            tokens = order_tokens(numbers, is_masked=mask is not None)
            return {"attention_mask": {"sliding_attention": tokens}} | _positions(self, inputs, call, numbers)

        refuse_packed(inputs, call, reason)
        if any(each.dense and each._indexer() is not None for each in self._attentions()):
            raise ValueError(f"dense: expected False where {reason}, as transformers' attention has no such mode")
        stop_learning(self, cache_in(call), reason)
        if SKIPS_PADDING and isinstance(mask, Tensor) and mask.ndim == 2 and call["position_ids"] is not None:
            return _positions(self, inputs, call, mask.cumsum(-1))
        return {}


def _positions(model: Any, inputs: Tensor, call: dict[str, Any], numbers: Tensor) -> dict[str, Tensor]:
    """An entry is rotated to its place in its document, so ids that only count the columns must give tokens theirs."""
    if not _compresses(model):
        return {}
    given, length = call["position_ids"], inputs.shape[1]
    columns = torch.arange(numbers.shape[1], device=numbers.device)[-length:]
    own = (numbers[:, -length:] - 1).clamp_min(0)
    return {"position_ids": own if given is None else own.where(given.to(own.device) == columns, given.to(own.device))}


def _compresses(model: Any) -> bool:
    return any(kind != "sliding_attention" for kind in model.config.layer_types)


def _why_not_call(model: Any, inputs: Tensor, call: dict[str, Any]) -> str | None:
    mask, cache = call["attention_mask"], cache_in(call)
    if cache is not None and type(cache) is not DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    if cache is not None and cache.get_seq_length():
        return "the cache holds earlier tokens"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == inputs.shape[:2]):
        return "attention_mask is not [batch, length]"
    if model._setting(call, "output_attentions"):
        return "output_attentions is set"
    if model._setting(call, "is_causal") is False:
        return "is_causal is False"
    if SKIPS_PADDING or mask is None or not (_compresses(model) and _may_decode(model, call)) or mask.all():
        return None
    # Nothing continues packed rows.
    if are_packed(number_tokens(inputs, call)):
        return None
    if not torch.compiler.is_compiling() and (mask[:, 1:] > mask[:, :-1]).any():
        _warn_once(_COMPRESSES_PADDING)
    return "this version's cache holds entries of the padding"


def _may_decode(model: Any, call: dict[str, Any]) -> bool:
    """A cache that only the config asks for counts in plain inference, unless compiled: to check the mask waits."""
    if cache_in(call) is not None or call["use_cache"]:
        return not (model.training and torch.is_grad_enabled())
    is_plain = not (model.training or torch.is_grad_enabled() or torch.compiler.is_compiling())
    return is_plain and model._setting(call, "use_cache")


def _why_not_model(model: Any) -> str | None:
    attentions, rope = model._attentions(), model.rotary_emb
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
