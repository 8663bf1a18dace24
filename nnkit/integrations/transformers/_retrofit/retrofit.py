"""Adds mHC and Engram to a transformers language model."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from nnkit import _checks as check
from nnkit._shards import is_distributed
from nnkit.integrations.transformers._retrofit import pretrained
from nnkit.integrations.transformers._retrofit.additions import Additions
from nnkit.integrations.transformers._retrofit.mixin import subclass

Model = TypeVar("Model", bound=nn.Module)


def retrofit(
    model: Model,
    *,
    streams: int | None = 4,
    engram_layers: Sequence[int] = (1,),
    table_size: int = 8192,
    token_map: Tensor | Sequence[int] | None = None,
    max_ngram: int = 3,
    heads: int = 8,
    row_width: int = 64,
    sparse: bool = False,
) -> Model:
    """Add mHC and Engram to a causal language model, such as a Llama, in place. Returns `model`.

    Its logits start unchanged. Each attention and MLP runs in an mHC block of `streams` streams, and an Engram goes
    ahead of each of the zero-based `engram_layers`. `streams=None` leaves mHC out, and `engram_layers=()` Engram.
    The other settings are those of `NgramHash` and `Engram`.

    `AutoModelForCausalLM.from_pretrained` loads what the model saves, once this package is imported.
    """
    own: Any = model
    _check_model(own)
    if streams is not None:
        check.integer("streams", streams)
    if not isinstance(engram_layers, Sequence):
        raise TypeError(f"engram_layers: expected a sequence of layer numbers, got {type(engram_layers).__name__}")
    if streams is None and not engram_layers:
        raise ValueError("streams: expected a number unless there are engram_layers, got nothing to add")
    settings: dict[str, Any] = {
        "streams": streams,
        "engram_layers": list(engram_layers),
        "vocab_size": own.get_input_embeddings().num_embeddings,
        "table_size": table_size,
        "max_ngram": max_ngram,
        "heads": heads,
        "row_width": row_width,
        "sparse": sparse,
    }
    additions = Additions(model, token_map=token_map, **settings)

    # Other models may share the config.
    shared, config = own.config, copy.deepcopy(own.config)
    config.__class__ = pretrained.config_class(type(shared))
    config.retrofit = settings
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
    additions.attach()
    own.__class__ = subclass(pretrained.Model, own.__class__)
    if own.name_or_path:
        # An adapter records this as its base, and would be loaded onto the plain model by that name.
        own.name_or_path = f"retrofit({own.name_or_path})"
    return model


def _check_model(model: Any) -> None:
    kind, config = type(model).__name__, type(getattr(model, "config", None))
    if isinstance(model, pretrained.Model):
        raise ValueError(f"model: expected a plain model, got a {kind} that is retrofitted already")
    if hasattr(model, "peft_config"):
        raise ValueError("model: expected one without adapters, got one with. Retrofit it first, or merge them")
    if config not in MODEL_FOR_CAUSAL_LM_MAPPING or not isinstance(model, MODEL_FOR_CAUSAL_LM_MAPPING[config]):
        raise TypeError(f"model: expected a causal language model, as AutoModelForCausalLM returns, got {kind}")
    if model.is_remote_code():
        raise TypeError(f"model: expected one of transformers' own classes, got {kind}, which is remote code")
    if any(map(is_distributed, model.parameters())):
        raise ValueError("model: expected whole weights, got sharded ones. Retrofit it first")
    if "disk" in (places := set(getattr(model, "hf_device_map", {}).values())) or ("cpu" in places and len(places) > 1):
        raise ValueError("model: expected weights that stay on their devices, got a device_map that offloads some")
