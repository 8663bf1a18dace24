"""The conversion of a model's linear layers to 4-bit weights."""

import warnings
from collections.abc import Iterable
from typing import TypeGuard, TypeVar

from torch import nn

from nnkit._torch import has_forward_hooks
from nnkit.functional.quant.int4_linear import GROUP_SIZE, check_int4_settings
from nnkit.modules._projection import Projection
from nnkit.modules.int4_linear import Int4Linear

M = TypeVar("M", bound=nn.Module)


def convert_to_int4(
    model: M, *, group_size: int | None = GROUP_SIZE, activation_bits: int = 8, skip: Iterable[str] = ()
) -> M:
    """Replace the linear layers of `model` by `Int4Linear`s, in place, and return it. An error changes nothing.

    These stay: the modules named in `skip` and all inside them, layers whose weight another kind of module also
    holds, such as an embedding, and layers with behaviour of their own: subclasses, and those with hooks.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise TypeError("model: expected a module that holds linear layers, got one itself: use Int4Linear.from_linear")
    # Every group size divides 0. Each layer checks its own width.
    check_int4_settings(0, group_size, activation_bits)
    places = _convertible(model, skip)
    layers: dict[nn.Linear, Int4Linear] = {}
    for name, linear in places.items():
        if linear not in layers:
            try:
                layers[linear] = Int4Linear.from_linear(linear, group_size=group_size, activation_bits=activation_bits)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{error}, in the layer {name!r}, which skip can leave out") from None
    if not places:
        warnings.warn("convert_to_int4 found no plain nn.Linear to convert", stacklevel=2)
    for name, linear in places.items():
        model.set_submodule(name, layers[linear])
    return model


def _convertible(model: nn.Module, skip: Iterable[str]) -> dict[str, nn.Linear]:
    """The layers to convert, under every name that they have."""
    if isinstance(skip, str) or not isinstance(skip, Iterable):
        raise TypeError(f"skip: expected a list of module names, got {skip!r}")
    modules, skipped = dict(model.named_modules(remove_duplicate=False)), set()
    for name in skip:
        if not isinstance(name, str) or name not in modules:
            raise ValueError(f"skip: expected names from model.named_modules(), got {name!r}")
        skipped.update(modules[name].modules())
    others = (module for module in modules.values() if not isinstance(module, nn.Linear))
    tied = {id(param) for module in others for param in module.parameters(recurse=False)}
    return {
        name: module
        for name, module in modules.items()
        if _is_plain_linear(module) and module not in skipped and id(module.weight) not in tied
    }


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    # Even a subclass that adds nothing can be a mark: nn.MultiheadAttention reads its out_proj and never calls it.
    altered = has_forward_hooks(module) or "forward" in vars(module)
    return type(module) in (nn.Linear, Projection) and not altered
