"""The base model of DeepSeek-V3.2 and both GLMs."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from nnkit.integrations.transformers._guards import READS_BOUNDS, refuse_packed
from nnkit.integrations.transformers._model import Model
from nnkit.integrations.transformers._part import cache_in


class LatentModel(Model):
    # Whether it builds a length-by-length mask, as in older versions of transformers.
    _makes_square_mask = False

    def _prepare(self: Any, inputs: Tensor, call: dict[str, Any]) -> dict[str, Any]:
        mask, cache = call["attention_mask"], cache_in(call)
        if self._makes_square_mask and isinstance(mask, Tensor) and mask.ndim == 4:
            # The caller has said what each token sees.
            return {}
        reason = self._why_not_call(cache)
        if not (READS_BOUNDS and call.get("cu_seq_lens_q") is not None):
            if reason is not None:
                refuse_packed(inputs, call, reason)
            elif cache is not None and not isinstance(cache, DynamicCache):
                # Decoding from it is compiled, and so cannot check what it was filled from.
                refuse_packed(inputs, call, f"the cache is a {type(cache).__name__}")
        is_plain = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        if reason or not (self._makes_square_mask and is_plain) or self._setting(call, "is_causal") is False:
            return {}
        # It hands a dict's masks to its layers as they are.
        real = None if mask is None else mask[:, : inputs.shape[1]]
        return {"attention_mask": dict.fromkeys(self.config.layer_types, real)}

    def _why_not_call(self: Any, cache: Any) -> str | None:
        attentions = self._attentions()
        if len(attentions) < sum(kind != "linear_attention" for kind in self.config.layer_types):
            return "some of it is not patched"
        for attention in attentions:
            if reason := attention._why_not_call(cache):
                return reason
        return None
