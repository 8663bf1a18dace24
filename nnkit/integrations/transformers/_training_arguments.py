"""What TrainingArguments mean for HybridOptimizer. An argument counts as set if it differs from its default."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

from transformers import TrainingArguments

from nnkit.optim import HybridOptimizer

BALANCE_RATE: float = inspect.signature(HybridOptimizer).parameters["balance_rate"].default
# HybridOptimizer's keywords, and the arguments that give them.
_SOURCES = {
    "lr": ("learning_rate",),
    "weight_decay": ("weight_decay",),
    "max_grad_norm": ("max_grad_norm",),
    "adamw_betas": ("adam_beta1", "adam_beta2"),
    "adamw_eps": ("adam_epsilon",),
}
_FOR_OTHER_OPTIMIZERS = ("optim", "optim_args", "optim_target_modules")


def builder(
    args: TrainingArguments, class_and_keywords: Any, given: Mapping[str, Any]
) -> functools.partial[HybridOptimizer] | None:
    """What makes the optimizer for a model, or None if the user has asked for another kind."""
    kind, keywords = class_and_keywords or (None if _is_set(args, "optim") else HybridOptimizer, {})
    if not (isinstance(kind, type) and issubclass(kind, HybridOptimizer)):
        return None
    _check(args, given, {name: [value] for name, value in keywords.items()})
    return functools.partial(kind, **_settings(args) | dict(given) | keywords)


def check_agreement(optimizer: HybridOptimizer, args: TrainingArguments, given: Mapping[str, Any]) -> None:
    """A user's own optimizer keeps its settings, so an argument that says otherwise would have no effect."""
    groups = optimizer.param_groups
    adamw = [group for group in groups if group["rule"] == "adamw"]
    held = {
        "lr": [float(group.get("initial_lr", group["lr"])) for group in groups],
        "weight_decay": [group["weight_decay"] for group in groups],
        "max_grad_norm": [optimizer.max_grad_norm],
        "adamw_betas": [tuple(group["betas"]) for group in adamw],
        "adamw_eps": [group["eps"] for group in adamw],
        "balance_rate": [optimizer.balance_rate],
    }
    if "overrides" in given:
        raise ValueError("overrides: expected them in the constructor of the optimizer that was passed, got them here")
    _check(args, given, held)


def _check(args: TrainingArguments, given: Mapping[str, Any], held: Mapping[str, list[Any]]) -> None:
    """Each setting that the user has made must be among the values that the optimizer holds, if it holds any."""
    for name in _FOR_OTHER_OPTIMIZERS:
        if _is_set(args, name):
            raise ValueError(f"{name}: expected its default with HybridOptimizer, got {getattr(args, name)!r}")
    made = {name: value for name, value in _settings(args).items() if _is_set(args, *_SOURCES[name])} | dict(given)
    for name, value in made.items():
        if held.get(name) and not any(_same(value, each) for each in held[name]):
            label = " and ".join(_SOURCES.get(name, (name,)))
            raise ValueError(f"{label}: expected the default or the optimizer's own {held[name][0]!r}, got {value!r}")


def _same(first: Any, second: Any) -> bool:
    # A rate in a tensor has been rounded.
    are_floats = isinstance(first, float) and isinstance(second, float)
    return math.isclose(first, second, rel_tol=1e-6) if are_floats else first == second


def _is_set(args: TrainingArguments, *names: str) -> bool:
    return any(getattr(args, name) != getattr(TrainingArguments, name) for name in names)


def _settings(args: TrainingArguments) -> dict[str, Any]:
    return {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "max_grad_norm": args.max_grad_norm if args.max_grad_norm > 0 else None,
        "adamw_betas": (args.adam_beta1, args.adam_beta2),
        "adamw_eps": args.adam_epsilon,
    }
