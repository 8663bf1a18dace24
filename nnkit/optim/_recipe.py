"""DeepSeek-V4.1's recipe: the rule and settings of each of a model's parameters, and a user's changes to them."""

import fnmatch
import inspect
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._torch import FSDP_CHILD
from nnkit.modules._short_conv import ShortConv
from nnkit.modules.engram import Engram
from nnkit.modules.engram_gate import EngramGate
from nnkit.optim._fused_matrices import rows_to_split
from nnkit.optim.muon import Muon
from nnkit.optim.sinkhorn import SinkhornOptimizer
from nnkit.optim.split import find_tables, unwrapped

_ENGRAM_FACTOR = 5.0
# Names of what may have the shape of a matrix, and is none: pos_embed, cls_token, position_bias, A_log and the like.
_NOT_A_MATRIX = re.compile(r"bias|embed|token|sink|scale|norm|_log$|(^|_)(base|pos|position|ape)(_|$)", re.IGNORECASE)
_NORM_WEIGHTS = ("weight", "gamma", "scale", "g")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)(\.|$)")


def _keywords(optimizer: type) -> dict[str, Any]:
    listed = inspect.signature(optimizer).parameters.values()
    return {each.name: each.default for each in listed if each.kind is each.KEYWORD_ONLY and each.name != "group"}


_DEFAULTS = {
    "muon": _keywords(Muon),
    "sinkhorn": _keywords(SinkhornOptimizer),
    "adamw": {"betas": (0.9, 0.95), "eps": 1e-20, "weight_decay": 0.0, "stochastic_rounding": True, "seed": 0},
}
_SETTINGS = {"rule", "lr_factor"}.union(*_DEFAULTS.values())


def plain_name(name: str) -> str:
    """Without what torch.compile and activation checkpointing add."""
    return _WRAPPERS.sub("", name).removesuffix(".")


class Recipe:
    def __init__(self, model: nn.Module, weight_decay: float, overrides: Mapping[Any, Any]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
        if not isinstance(overrides, Mapping):
            raise TypeError(f"overrides: expected a dict, got {type(overrides).__name__}")
        if any(name.endswith(FSDP_CHILD) for name, _ in model.named_modules()):
            raise TypeError("model: expected FSDP2, got FullyShardedDataParallel, which flattens the matrices")
        self.model, self.weight_decay = unwrapped(model), weight_decay
        # By name, because sharding replaces the parameters.
        self.changes: dict[str, dict[str, Any]] = {}
        for key, value in overrides.items():
            self._override(key, value)

    def names(self) -> dict[Tensor, str]:
        return {param: plain_name(name) for name, param in self.model.named_parameters()}

    def left_out(self, groups: list[dict[str, Any]]) -> dict[str, Tensor]:
        """The model's parameters that neither these groups nor, by an override, another optimizer has."""
        held = {id(param) for group in groups for param in group["params"]}
        others = {plain_name(name): param for name, param in self.model.named_parameters() if id(param) not in held}
        return {name: param for name, param in others.items() if self.changes.get(name, {}).get("rule", True)}

    def groups(self, params: Iterable[Tensor], given: Mapping[str, Any] = {}) -> list[dict[str, Any]]:
        """Parameters with equal settings share a group. Those that are `given` win."""
        names, chosen = self.names(), self._recipe()
        groups: list[tuple[dict[str, Any], list[Tensor]]] = []
        for param in params:
            if param not in names:
                raise ValueError(f"params: expected parameters of the model, got another of shape {list(param.shape)}")
            changes = self.changes.get(names[param], {}) | dict(given)
            if (rule := changes.get("rule", chosen[param]["rule"])) is None:
                continue
            check.choice("rule", rule, tuple(_DEFAULTS))
            settings = {"rule": rule, "lr_factor": 1.0} | _DEFAULTS[rule]
            # A setting of another rule, such as AdamW's betas for a matrix, does not apply.
            settings |= {name: value for name, value in (chosen[param] | changes).items() if name in settings}
            members = next((members for other, members in groups if other == settings), None)
            if members is None:
                groups.append((settings, members := []))
            members.append(param)
        extra = {name: value for name, value in given.items() if name not in _SETTINGS}
        groups.sort(key=lambda group: list(_DEFAULTS).index(group[0]["rule"]))
        return [each | extra | {"params": own, "param_names": [names[param] for param in own]} for each, own in groups]

    def _recipe(self) -> dict[Tensor, dict[str, Any]]:
        chosen = {param: {"rule": "sinkhorn", "weight_decay": 0.0} for param in find_tables(self.model)}
        split = rows_to_split(self.model)
        for module in self.model.modules():
            if isinstance(module, Engram) and module.embed.weight in chosen:
                chosen[module.embed.weight]["lr_factor"] = _ENGRAM_FACTOR
        for path, module in self.model.named_modules():
            # A list or a dict of parameters has the name that says what they are.
            is_list = isinstance(module, nn.ParameterList | nn.ParameterDict)
            for name, param in module.named_parameters(recurse=False):
                rule, decays = _kind(module, path.rpartition(".")[2] if is_list else name, param)
                decay = self.weight_decay if decays else 0.0
                chosen.setdefault(param, {"rule": rule, "weight_decay": decay, "split_rows": split.get(param)})
        return chosen

    def _override(self, key: Any, value: Any) -> None:
        label = key.__name__ if isinstance(key, type) else repr(key) if isinstance(key, str) else type(key).__name__
        changes = dict(value) if isinstance(value, Mapping) else {"rule": value}
        if unknown := [name for name in changes if name not in _SETTINGS]:
            known = ", ".join(sorted(_SETTINGS))
            raise ValueError(f"overrides, {label}: expected settings among {known}, got {unknown[0]!r}")
        check.choice(f"overrides, {label}", rule := changes.get("rule"), (*_DEFAULTS, None))
        matched = self._matching(key)
        # Given for a whole module, a rule for matrices spares its biases.
        suited = [p for p in matched if {"muon": p.ndim >= 2, "sinkhorn": p.ndim == 2}.get(rule or "", True)]
        if not suited:
            found = f"none that suits {rule!r}" if matched else "none"
            raise ValueError(f"overrides, {label}: expected it to match parameters of the model, got {found}")
        names = self.names()
        for param in suited:
            self.changes.setdefault(names[param], {}).update(changes)

    def _matching(self, key: Any) -> list[nn.Parameter]:
        if isinstance(key, str):
            # A tied parameter has several names, and a module's name stands for all that it holds.
            listed = self.model.named_parameters(remove_duplicate=False)
            paths = [(itertools.accumulate(plain_name(name).split("."), "{}.{}".format), p) for name, p in listed]
            return [param for prefixes, param in paths if any(fnmatch.fnmatchcase(each, key) for each in prefixes)]
        if isinstance(key, Tensor):
            return [param for param in self.model.parameters() if param is key]
        if not isinstance(key, nn.Module | type):
            raise TypeError(f"overrides: expected names, parameters, modules or classes, got {type(key).__name__}")
        own = unwrapped(key) if isinstance(key, nn.Module) else None
        found = [each for each in self.model.modules() if (isinstance(each, key) if own is None else each is own)]  # type: ignore[arg-type]
        return [param for module in found for param in module.parameters()]


def _kind(owner: nn.Module, name: str, param: Tensor) -> tuple[str, bool]:
    """The rule of a parameter that is no table, and whether it decays."""
    kind = type(owner).__name__
    if isinstance(owner, EngramGate | ShortConv):
        return "adamw", True
    if re.search(r"Norm(\d[dD]|Gated)?$", kind):
        return "adamw", name in _NORM_WEIGHTS
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or param.ndim < 2 or _NOT_A_MATRIX.search(name):
        return "adamw", False
    # transformers' Conv1D is a linear layer.
    if param.ndim > 3 or min(param.shape[-2:]) < 2 or hasattr(owner, "kernel_size"):
        return "adamw", name == "weight"
    return "muon", True
