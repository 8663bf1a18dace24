"""Finds the modules that nnkit can run, and changes their classes."""

import importlib
import sys
from typing import Any, TypeVar

import torch
from torch import nn

from nnkit.integrations.transformers._part import Part, change_class, hand_over, has_foreign_forward
from nnkit.integrations.transformers._router import Router

Model = TypeVar("Model", bound=nn.Module)

_FAMILIES = {
    f"transformers.models.{family}.modeling_{family}": f"nnkit.integrations.transformers._{family}"
    for family in ("deepseek_v32", "deepseek_v4", "glm5_next", "glm_moe_dsa", "qwen4_exp")
}


def patch(model: Model) -> Model:
    """Make a DeepSeek-V3.2, DeepSeek-V4, GLM-5, GLM-5-next or Qwen4 model run on nnkit's ops. Returns `model`.

    It changes this instance alone, in place, and keeps its parameters, hooks, state dict and config. `model` may
    also be a module that holds such a model. A part that nnkit cannot run, such as FP8 experts, is left to
    transformers with a warning, or under a named kernel backend raises before anything changes.

    The routers then count their load, for balancing. A hash table that was never filled gets a balanced random one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    parts = _parts()
    originals = tuple(parts)
    found = [module for module in model.modules() if isinstance(module, originals)]
    if not found:
        raise TypeError(
            "model: expected transformers' Qwen4, GLM-5, DeepSeek-V3.2, DeepSeek-V4 or GLM-5-next, or a module that "
            f'holds one, got {type(model).__name__}. Other MoE models can call set_experts_implementation("nnkit")'
        )

    for block in model.modules():
        experts = getattr(block, "experts", None) if type(block).__module__ in _FAMILIES else None
        if experts is not None and not any(isinstance(module, originals) for module in experts.modules()):
            hand_over(experts, "they replace the model's own experts, as quantised ones do")
    chosen: list[Any] = []
    for module in found:
        if isinstance(module, Part):
            continue
        reason = _why_not(module, parts.get(type(module)))
        if reason is None:
            chosen.append(module)
        else:
            hand_over(module, reason)

    # The buffers that this makes may be trained with later.
    with torch.inference_mode(False):
        for module in chosen:
            change_class(module, parts[type(module)])
            module._adopt(model)
    for module in model.modules():
        # FSDP2 gives a model a class of its own. Taken for custom code, it would save under names that do not load.
        if hasattr(type(module), "is_custom_code"):
            module.is_custom_code = module.is_custom_code
    return model


def unpatched_routers(model: nn.Module) -> list[Any]:
    """Those that `patch` would take."""
    parts = {original: part for original, part in _parts().items() if issubclass(part, Router)}
    return [each for each in model.modules() if type(each) in parts and _why_not(each, parts[type(each)]) is None]


def _parts() -> dict[type, type]:
    """The patched class for each original: the public classes that a family's file defines.

    A family that was never imported has no model to patch.
    """
    families = [importlib.import_module(ours) for theirs, ours in _FAMILIES.items() if theirs in sys.modules]
    return {
        part.__bases__[-1]: part
        for family in families
        for name, part in vars(family).items()
        if isinstance(part, type) and part.__module__ == family.__name__ and not name.startswith("_")
    }


def _why_not(module: nn.Module, part: type[Part] | None) -> str | None:
    if part is None:
        return "it is a subclass, such as sharding makes; patch the model first"
    if has_foreign_forward(module):
        return "something else has replaced its forward"
    return part._why_not(module)
