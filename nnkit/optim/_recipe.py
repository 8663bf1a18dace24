"""HybridOptimizer's groups: the default rules, a user's changes to them, and which parameters share settings."""

import fnmatch
import inspect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._torch import FSDP_CHILD
from nnkit.optim._default_rules import default_rules
from nnkit.optim._group import Group
from nnkit.optim._layers import plain_name, unwrapped
from nnkit.optim.muon import Muon
from nnkit.optim.sinkhorn import SinkhornOptimizer


def _keywords(optimizer: type) -> dict[str, Any]:
    listed = inspect.signature(optimizer).parameters.values()
    return {each.name: each.default for each in listed if each.kind is each.KEYWORD_ONLY and each.name != "group"}


ADAMW_BETAS, ADAMW_EPS = (0.9, 0.95), 1e-20
_ADAMW = {"betas": ADAMW_BETAS, "eps": ADAMW_EPS, "weight_decay": 0.0, "stochastic_rounding": True, "seed": 0}
# Each rule's settings.
DEFAULTS = {
    rule: {"rule": rule, "lr_factor": 1.0} | own
    for rule, own in {"muon": _keywords(Muon), "sinkhorn": _keywords(SinkhornOptimizer), "adamw": _ADAMW}.items()
}
_SETTINGS = {name for own in DEFAULTS.values() for name in own}

_Chosen = dict[Tensor, dict[str, Any]]


class Recipe:
    def __init__(
        self, model: nn.Module, weight_decay: float, overrides: Mapping[Any, Any], adamw: Mapping[str, Any] = {}
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}. Pass the model itself")
        if not isinstance(overrides, Mapping):
            raise TypeError(f"overrides: expected a dict, got {type(overrides).__name__}")
        if any(name.endswith(FSDP_CHILD) for name, _ in model.named_modules()):
            raise TypeError("model: expected FSDP2, got FullyShardedDataParallel, which flattens the matrices")
        self.model, self.weight_decay, self.adamw = unwrapped(model), weight_decay, dict(adamw)
        # By name, because sharding replaces the parameters.
        self.changes: dict[str, dict[str, Any]] = {}
        chosen, names, entries = self._chosen(), self.names(), []
        for key, value in overrides.items():
            shown = key.__name__ if isinstance(key, type) else repr(key) if isinstance(key, str) else type(key).__name__
            label, settings = f"overrides, {shown}", dict(value) if isinstance(value, Mapping) else {"rule": value}
            matched = self._matching(key, chosen)
            for param, own in _changes(label, matched, settings).items():
                chosen[param].update(own)
                self.changes.setdefault(names[param], {}).update(own)
            entries.append((label, settings, [chosen[param] for param in matched]))
        # A later entry may change the rules.
        for entry in entries:
            _check_applies(*entry)

    def names(self) -> dict[Tensor, str]:
        return {param: plain_name(name) for name, param in self.model.named_parameters()}

    def left_out(self, groups: list[dict[str, Any]], *, on_purpose: bool = False) -> dict[str, Tensor]:
        """The model's parameters that are in none of these groups, and that an override gave away or did not."""
        held = {id(param) for group in groups for param in group["params"]}
        others = {plain_name(name): param for name, param in self.model.named_parameters() if id(param) not in held}
        given_away = {name for name in others if self.changes.get(name, {}).get("rule", "") is None}
        return {name: param for name, param in others.items() if (name in given_away) == on_purpose}

    def groups(self, params: Iterable[Tensor]) -> list[Group]:
        chosen = self._chosen()
        return self._grouped({param: chosen[param] for param in params})

    def added_groups(self, param_group: dict[str, Any]) -> list[Group]:
        """For the argument of `add_param_group`, whose settings are one more override."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            found = f"the keys {list(param_group)}" if isinstance(param_group, dict) else type(param_group).__name__
            raise TypeError(f"param_group: expected a dict with 'params', got {found}")
        chosen, given = self._chosen(), param_group["params"]
        params = [given] if isinstance(given, Tensor) else [p[-1] if isinstance(p, tuple) else p for p in given]
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"params: expected parameters, got {type(param).__name__}")
            if param not in chosen:
                raise ValueError(f"params: expected parameters of the model, got another of shape {list(param.shape)}")
        settings = {name: value for name, value in param_group.items() if name in _SETTINGS}
        added = {param: chosen[param] | own for param, own in _changes("param_group", params, settings).items()}
        _check_applies("param_group", settings, added.values())
        if not (groups := self._grouped(added)):
            raise ValueError("params: expected one to train, got only those that are left to another optimizer")
        # Such as `lr`, or a name of the user's.
        others = {name: value for name, value in param_group.items() if name not in _SETTINGS}
        return [Group(others | group) for group in groups]

    def _chosen(self) -> _Chosen:
        names = self.names()
        for param, name in names.items():
            if nn.parameter.is_lazy(param):
                raise ValueError(f"parameter {name}: expected a shape, got a lazy one. Run the model once first")
        defaults = default_rules(self.model, self.weight_decay)
        return {param: defaults[param] | self.changes.get(name, {}) for param, name in names.items()}

    def _grouped(self, chosen: _Chosen) -> list[Group]:
        """Parameters with equal settings share a group. They are in the model's order, so all ranks agree."""
        groups: list[tuple[dict[str, Any], bool, dict[str, Tensor]]] = []
        for param, name in self.names().items():
            if param in chosen and (rule := chosen[param]["rule"]) is not None:
                defaults = DEFAULTS[rule] | (self.adamw if rule == "adamw" else {})
                settings = {setting: chosen[param].get(setting, value) for setting, value in defaults.items()}
                # A weight decay of 0 must not merge groups, or a run could not resume with another.
                decays = chosen[param]["decays"]
                members = next((group[2] for group in groups if group[:2] == (settings, decays)), None)
                if members is None:
                    groups.append((settings, decays, members := {}))
                members[name] = param
        groups.sort(key=lambda group: list(DEFAULTS).index(group[0]["rule"]))
        return [Group(settings, params=list(own.values()), param_names=list(own)) for settings, _, own in groups]

    def _matching(self, key: Any, chosen: _Chosen) -> list[Any]:
        if isinstance(key, str) and key in DEFAULTS:
            return [param for param, own in chosen.items() if own["rule"] == key]
        if isinstance(key, str):
            # A tied parameter has several names, and a module's name stands for all that it holds.
            listed, pattern = self.model.named_parameters(remove_duplicate=False), plain_name(key)
            paths = [(itertools.accumulate(plain_name(name).split("."), "{}.{}".format), p) for name, p in listed]
            return [p for prefixes, p in paths if any(fnmatch.fnmatchcase(each, pattern) for each in prefixes)]
        if isinstance(key, Tensor):
            return [key] if key in chosen else []
        if isinstance(key, nn.Module):
            return [param for param in key.parameters() if param in chosen]
        if isinstance(key, type):
            return [p for module in self.model.modules() if isinstance(module, key) for p in module.parameters()]
        raise TypeError(f"overrides: expected names, parameters, modules or classes, got {type(key).__name__}")


def _changes(label: str, params: list[Any], settings: dict[str, Any]) -> _Chosen:
    """Each parameter's new settings. Given for a whole module, a rule for matrices spares its biases."""
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise ValueError(f"{label}: expected settings among {', '.join(sorted(_SETTINGS))}, got {unknown[0]!r}")
    check.choice(label, rule := settings.get("rule"), (*DEFAULTS, None))
    suited = {p for p in params if {"muon": p.ndim >= 2, "sinkhorn": p.ndim == 2}.get(rule or "", True)}
    if not suited:
        found = f"none that suits {rule!r}" if params else "none. A pattern spans a whole name, as '*.q_proj' does"
        raise ValueError(f"{label}: expected it to match parameters of the model, got {found}")
    without_rule = {name: value for name, value in settings.items() if name != "rule"}
    return {param: settings if param in suited else without_rule for param in params}


def _check_applies(label: str, settings: dict[str, Any], chosen: Iterable[dict[str, Any]]) -> None:
    """A parameter ignores the settings of other rules. One that all of them ignore is a mistake."""
    rules = {own["rule"] for own in chosen}
    for name in settings:
        if name != "rule" and not any(name in DEFAULTS.get(rule, ()) for rule in rules):
            known = " or ".join(sorted(map(repr, rules)))
            raise ValueError(f"{label}: expected settings of its parameters' rule, {known}, got {name!r}")
