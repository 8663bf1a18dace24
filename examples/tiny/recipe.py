"""What --no-muon and --no-sinkhorn change in HybridOptimizer's recipe, and the state of runs that predate it."""

from typing import Any

from torch import nn

import nnkit
from tiny.settings import Settings


def overrides(model: nn.Module, settings: Settings) -> dict[nn.Parameter, dict[str, Any]]:
    """None by default. Without Muon, AdamW is the usual one: torch's epsilon, and decay for every matrix but tables."""
    tables, rest = nnkit.split_parameters(model)
    adamw: dict[str, Any] = {"rule": "adamw"} if settings.muon else {"rule": "adamw", "eps": 1e-8}
    changes = {} if settings.sinkhorn else dict.fromkeys(tables, adamw)
    if not settings.muon:
        changes |= {param: adamw | {"weight_decay": 0.1 if param.ndim > 1 else 0.0} for param in rest}
    return changes


def merged_state(saved: list[dict[str, Any]], model: nn.Module, optimizer: nnkit.HybridOptimizer) -> dict[str, Any]:
    """One state dict from those of formats 1 to 3: SinkhornOptimizer's, unless with --no-sinkhorn, and AdamW's."""
    tables, rest = nnkit.split_parameters(model)
    rest.sort(key=lambda param: param.ndim <= 1)
    listed = [tables, rest] if len(saved) == 2 else [rest + tables]
    states = {own[key]: state for own, each in zip(listed, saved, strict=True) for key, state in each["state"].items()}
    params = [param for group in optimizer.param_groups for param in group["params"]]

    # The tables' groups differed only in their rates.
    sinkhorn = saved[0]["param_groups"][0]
    groups = optimizer.state_dict()["param_groups"]
    for group in groups:
        if group["rule"] == "sinkhorn":
            group.update({name: sinkhorn[name] for name in group.keys() & sinkhorn.keys() - {"params"}})
    return {"state": {key: states[p] for key, p in enumerate(params) if p in states}, "param_groups": groups}
