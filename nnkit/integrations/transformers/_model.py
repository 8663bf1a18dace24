"""What the families' base models share: each looks at a call before its layers do."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from nnkit.integrations.transformers._guards import check_faults
from nnkit.integrations.transformers._learning import LearningAttention
from nnkit.integrations.transformers._mhc import as_keywords, layer_defaults
from nnkit.integrations.transformers._part import Part, cache_in, original_of


class Model(Part):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if (original := original_of(cls)) is None:
            return
        # transformers looks up what the `output_*` flags record by the class's full name.
        _CAN_RECORD_REGISTRY.update({str(cls): original._can_record_outputs})
        if original in cls.__bases__:
            # It answers these from the file that defines the class. Custom code would be saved under other names.
            for name in ("is_custom_code", "_can_set_attn_implementation", "_can_set_experts_implementation"):
                setattr(cls, name, getattr(original, name))
            cls.forward = _forward_for(original)  # type: ignore[attr-defined]

    def _prepare(self, inputs: Tensor, call: dict[str, Any]) -> dict[str, Any]:
        """The arguments to change, given the ids or embeddings and the others. Raises for a call that would mix."""
        raise NotImplementedError

    def _attentions(self: Any) -> list[Any]:
        """Looks inside wrappers too."""
        return [each for each in self.layers.modules() if isinstance(each, LearningAttention)]

    def _setting(self: Any, call: dict[str, Any], name: str) -> Any:
        return getattr(self.config, name, None) if call.get(name) is None else call[name]


def _forward_for(original: Any) -> Any:
    defaults = layer_defaults(original)

    # Trainer picks a dataset's columns by the signature.
    @functools.wraps(original.forward, assigned=("__doc__",), updated=())
    def forward(self: Any, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        call = as_keywords(defaults, args, kwargs)
        inputs, mask = call["inputs_embeds"] if input_ids is None else input_ids, call["attention_mask"]
        # Without any, the original says what is missing.
        if inputs is not None:
            check_faults(cache_in(call))
            if isinstance(mask, Tensor) and mask.ndim == 2:
                # transformers adds a mask up, and some collators put the documents' numbers in it.
                call["attention_mask"] = mask.bool()
            for attention in self._attentions() if torch.is_grad_enabled() else ():
                attention._place_loss()
            call |= self._prepare(inputs, call)
        return original.forward(self, input_ids=input_ids, **call)

    return forward
