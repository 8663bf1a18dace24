"""PEFT would freeze mHC and Engram, and leave them out of an adapter. This makes them its `modules_to_save`."""

import functools
from collections.abc import Mapping
from typing import Any

from nnkit._torch import is_called_from
from nnkit.integrations.transformers._retrofit.state import ADDITIONS


def include_additions(model: Any, configs: Mapping[str, Any]) -> None:
    """`configs` are those of the adapters that PEFT has just put into `model`, by name."""
    for adapter, config in configs.items():
        _widen(adapter, model)
        if config.inference_mode or not hasattr(config, "modules_to_save"):
            continue
        # A plain model's adapter has no values for them, and PEFT would fail to find those.
        if is_called_from("from_pretrained", "peft."):
            model.register_load_state_dict_post_hook(functools.partial(_include, adapter, config))
        else:
            _include(adapter, config, model)


def _include(adapter: str, config: Any, model: Any, *_: object) -> None:
    from peft.utils.other import ModulesToSaveWrapper, set_additional_trainable_modules

    modules = [(name.rpartition(".")[2], module) for name, module in model.named_modules()]
    listed = list(config.modules_to_save or ())
    if missing := [name for name in ADDITIONS if name in dict(modules) and name not in listed]:
        for name, module in modules:
            # "all-linear" has adapted Engram's projection, which trains whole instead.
            if name == "engram" and not isinstance(module, ModulesToSaveWrapper):
                module.wkv = getattr(module.wkv, "base_layer", module.wkv)
        config.modules_to_save = listed + missing
        set_additional_trainable_modules(model, config, model.config.to_dict(), adapter)
        _widen(adapter, model)


def _widen(adapter: str, model: Any) -> None:
    """PEFT keeps its own weights in float32, but not these copies. In 16 bits, AdamW's steps would round away."""
    for name, module in model.named_modules():
        if name.endswith(f".engram.modules_to_save.{adapter}"):
            module.float()
