"""What the patched classes share, and what happens to a module that nnkit cannot run."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nnkit._torch import only_calls_forward
from nnkit.backend import _warn_once, get_backend


class Part:
    """A mixin that replaces the forward of the transformers class that follows it among the bases.

    `patch` changes a module's class, and no constructor runs. The class keeps the original's name, by which
    device maps and FSDP's wrapping policies find it. Pickles name it too, so it cannot move.
    """

    @staticmethod
    def _why_not(module: Any) -> str | None:
        """Why this part would not compute what an unpatched module does, or None."""
        return None

    def _adopt(self, model: nn.Module) -> None:
        """In place of a constructor: runs once, when this module of `model` has changed its class."""

    def extra_repr(self) -> str:
        return "nnkit"


def original_of(kind: type) -> Any:
    """The class of transformers' that a patched class stands for. None for a mixin."""
    return next((each for each in kind.__mro__ if each.__module__.startswith("transformers.")), None)


def _bound_forward(module: nn.Module) -> str | None:
    """The attribute in which the instance keeps a forward of its own. accelerate's hooks call `_old_forward`."""
    return next((name for name in ("_old_forward", "forward") if name in vars(module)), None)


def has_foreign_forward(module: nn.Module) -> bool:
    name = _bound_forward(module)
    return name is not None and getattr(module, name) != MethodType(type(module).forward, module)


def can_bypass(module: Any, kind: type[nn.Module], device: torch.device) -> bool:
    """Whether its weight, read from outside, is all that a call of this `kind` of module would use."""
    if type(module).forward is not kind.forward or has_foreign_forward(module) or not only_calls_forward(module):
        return False
    weight = module.weight
    return type(weight) in (Tensor, nn.Parameter) and weight.device == device and getattr(module, "bias", None) is None


def cache_in(keywords: dict[str, Any]) -> Any:
    """By either of its names."""
    return keywords.get("past_key_values") if keywords.get("cache") is None else keywords["cache"]


def change_class(module: nn.Module, kind: type) -> None:
    module.__class__ = kind
    if name := _bound_forward(module):
        setattr(module, name, MethodType(type(module).forward, module))


def hand_over(module: Any, reason: str) -> None:
    """Say that transformers' own code runs a module. A named kernel backend refuses that."""
    backend, name = get_backend(), type(module).__name__
    if backend not in ("auto", "eager"):
        raise ValueError(f"backend {backend!r} cannot run {name}: {reason}")
    _warn_once(f"nnkit leaves {name} to transformers: {reason}")
