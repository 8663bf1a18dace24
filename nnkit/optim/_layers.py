"""A model as its author wrote it, seen through torch's wrappers, PEFT's and parametrizations."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from nnkit._torch import WRAPPED_CHILDREN

_IN_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPED_CHILDREN)})(\.|$)")
_IN_ADAPTER = ("base_layer", "original_module", "token_adapter")


def plain_name(name: str) -> str:
    """Without what torch.compile and activation checkpointing add."""
    return _IN_WRAPPER.sub("", name).removesuffix(".")


def unwrapped(model: Any) -> nn.Module:
    """The model inside DistributedDataParallel, torch.compile and activation checkpointing."""
    for name, child in model.named_children():
        if name in WRAPPED_CHILDREN or isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            return unwrapped(child)
    return model


def layers_in(module: nn.Module, through: Collection[str] = WRAPPED_CHILDREN) -> list[nn.Module]:
    """What a wrapper stands for, or else the module itself. PEFT's `modules_to_save` adds copies."""
    children: dict[str, Any] = dict(module.named_children())
    inner = [children[name] for name in through if name in children]
    if hasattr(type(module), "adapter_layer_names"):
        inner += [children[name] for name in _IN_ADAPTER if name in children]
        inner += children.get("modules_to_save", {}).values()
    return [layer for each in inner for layer in layers_in(each, through)] or [module]


def named_layers(model: nn.Module, through: Collection[str] = WRAPPED_CHILDREN) -> dict[nn.Module, str]:
    """Each layer in the model's order, with the last part of its name. Adapters and parametrizations are none."""
    found: dict[nn.Module, str] = {}

    def visit(name: str, module: nn.Module) -> None:
        for layer in layers_in(module, through):
            if layer not in found:
                found[layer] = name
                for own, child in layer.named_children():
                    if own != "parametrizations" and not own.startswith("lora_"):
                        visit(own, child)

    visit("", model)
    return found


def own_parameters(layer: Any) -> Iterator[tuple[str, Tensor]]:
    """By the names that the layer reads. Reading a parametrized one would run code, which may change state."""
    for name, param in layer.named_parameters(recurse=False, remove_duplicate=False):
        # The hooks of pruning, spectral_norm and weight_norm compute `weight` from these.
        stem = re.sub(r"_(orig|v)$", "", name)
        yield stem if isinstance(vars(layer).get(stem), Tensor) else name, param
    if nn.utils.parametrize.is_parametrized(layer):
        for name, held in layer.parametrizations.items():
            if originals := list(held.parameters(recurse=False)):
                yield name, max(originals, key=lambda each: each.numel())


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that stand for a module's `weight`."""
    found = ((layer, dict(own_parameters(layer))) for layer in layers_in(module))
    weights = (own["weight"] if "weight" in own else getattr(layer, "weight", None) for layer, own in found)
    return [weight for weight in weights if isinstance(weight, nn.Parameter)]
