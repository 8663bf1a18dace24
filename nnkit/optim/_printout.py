"""What printing a HybridOptimizer shows: each group's settings and parameters, in as many lines for any depth."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from nnkit.optim._recipe import DEFAULTS, Recipe

_LAST_INDEX = re.compile(r"(.*)(?<![^.])(\d+)(?![^.])(.*)")


def describe(groups: list[dict[str, Any]], recipe: Recipe) -> Iterator[str]:
    for group in groups:
        defaults = DEFAULTS[group["rule"]]
        shown = [name for name, value in defaults.items() if name == "weight_decay" or group[name] != value]
        settings = ", ".join(f"{name}={_brief(name, group[name])}" for name in ("lr", *shown))
        yield f"{group['rule']}: {sum(param.numel() for param in group['params']):,} values, {settings}"
        yield from _listed(zip(group["param_names"], group["params"], strict=True))
    for title, on_purpose in (("left to another optimizer:", True), ("not trained:", False)):
        if params := recipe.left_out(groups, on_purpose=on_purpose):
            yield from (title, *_listed(params.items()))


def _brief(name: str, value: Any) -> str:
    if name == "split_rows" and isinstance(value, list | tuple):
        return " + ".join(f"{len(list(same))} × {rows}" for rows, same in itertools.groupby(value))
    return f"{float(value):g}" if isinstance(value, float | Tensor) else str(value)


def _listed(params: Iterable[tuple[str, Tensor]]) -> list[str]:
    """A line for each parameter. Those that differ only in their indices, of layers or experts, share one."""
    lines = [(name, str(list(param.shape))) for name, param in params]
    while any(_LAST_INDEX.match(name) for name, _ in lines):
        alike: dict[tuple[str, str, str], list[int]] = {}
        for name, shape in lines:
            before, index, after = found.groups() if (found := _LAST_INDEX.match(name)) else (name, "", "")
            alike.setdefault((before, after, shape), []).extend([int(index)] if index else [])
        lines = [(before + _ranges(indices) + after, shape) for (before, after, shape), indices in alike.items()]
    return ["  " + re.sub(r"\{(\d+)\}", r"\1", name) + f" {shape}" for name, shape in lines]


def _ranges(indices: list[int]) -> str:
    """Such as {0,2-59}, or {1,3,5,…,59}."""
    neighbours = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = ([str(index) for _, index in run] for _, run in neighbours)
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    return "{" + ",".join(shown if len(shown) < 7 else [*shown[:3], "…", shown[-1]]) + "}" if shown else ""
