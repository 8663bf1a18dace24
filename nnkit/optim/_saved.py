"""SinkhornOptimizer's state dict: what it holds beyond torch's, and how one is checked and read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnkit.functional import _checks as check
from nnkit.functional.sinkhorn import MOMENTUM_DTYPES
from nnkit.modules._shards import is_distributed
from nnkit.optim._sharded import copy_for

# Version 1 had no lazy decay. Version 2 saved `momentum_dtype` as a torch.dtype.
FORMAT_VERSION = 3
_LAZY_FIELDS = ("row_decay", "row_norm")
_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in MOMENTUM_DTYPES}


def python_numbers(group: dict[str, Any]) -> dict[str, Any]:
    """The settings that are NumPy's numbers, as Python's. `torch.load` refuses the former."""
    numpy = {name: value for name, value in group.items() if isinstance(value, np.generic | np.ndarray)}
    return {name: value.item() for name, value in numpy.items() if value.size == 1}


def saved_group(group: dict[str, Any], states: dict[int, dict[str, Tensor]]) -> dict[str, Any]:
    """One of torch's packed groups, in the types that torch.distributed.checkpoint takes.

    That loads only the keys which a fresh optimizer has, and fails on one that an older checkpoint lacks. So the lazy
    fields can get no key of their own there, and a copy of them goes in a tuple, which it stores whole.
    """
    name = _DTYPE_NAMES[group["momentum_dtype"]]
    own = [states.get(key, {}) for key in group["params"]]
    lazy = tuple(tuple(state[field].cpu() for field in _LAZY_FIELDS if field in state) for state in own)
    changes = {"momentum_dtype": (name, lazy) if any(lazy) else name, "format_version": FORMAT_VERSION}
    return group | python_numbers(group) | changes


def loaded_groups(groups: list[dict[str, Any]], saved: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of a state dict that suits the optimizer's `groups`."""
    versions = {group.get("format_version") for group in saved.get("param_groups", [{}])}
    if not versions or not versions <= set(range(1, FORMAT_VERSION + 1)):
        found = "none, so another optimizer saved it" if None in versions else ", ".join(map(str, versions))
        raise ValueError(f"state_dict: expected a format version up to {FORMAT_VERSION}, got {found}")
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
    if sizes != saved_sizes:
        raise ValueError(f"state_dict: expected groups of {sizes} parameters, got {saved_sizes}")
    return [
        group | python_numbers(group) | {"momentum_dtype": _unpacked(group)[0], "format_version": FORMAT_VERSION}
        for group in saved["param_groups"]
    ]


def loaded_state(
    groups: list[dict[str, Any]], current: dict[Tensor, Any], saved: dict[str, Any]
) -> dict[Tensor, dict[str, Tensor]]:
    """Check a state dict's state against the parameters, and copy it to their devices."""
    loaded = {}
    for group, theirs in zip(groups, saved["param_groups"], strict=True):
        for param, key, lazy in zip(group["params"], theirs["params"], _unpacked(theirs)[1], strict=True):
            if state := saved["state"].get(key):
                state = state if state.keys() & _LAZY_FIELDS else state | dict(zip(_LAZY_FIELDS, lazy, strict=False))
                loaded[param] = _copied(f"state_dict, parameter {key}", state, param, current.get(param, {}))
    return loaded


def _unpacked(group: dict[str, Any]) -> tuple[Any, Any]:
    """A saved group's momentum dtype, and the lazy fields of each of its parameters."""
    packed = group["momentum_dtype"]
    name, lazy = packed if isinstance(packed, tuple | list) else (packed, [()] * len(group["params"]))
    return next((dtype for dtype, known in _DTYPE_NAMES.items() if known == name), name), lazy


def _copied(name: str, state: Any, param: Tensor, current: dict[str, Tensor]) -> dict[str, Tensor]:
    check.tensor(f"{name}, momentum_buffer", state.get("momentum_buffer"), param.shape, dtypes=MOMENTUM_DTYPES)
    check.tensor(f"{name}, step", state.get("step"), (), dtypes=(torch.int64,))
    lazy = _LAZY_FIELDS if state.keys() & _LAZY_FIELDS else ()
    for field in lazy:
        check.tensor(f"{name}, {field}", state.get(field), param.shape[:1], dtypes=check.WIDE_FLOATS)
    # torch.distributed.checkpoint fills a shard's own buffer, which a copy would double.
    buffer = state["momentum_buffer"]
    if not is_distributed(param) or buffer is not current.get("momentum_buffer"):
        buffer = copy_for(param, buffer, name)
    copied = {"momentum_buffer": buffer, "step": state["step"].to(param.device, copy=True)}
    return copied | {field: copy_for(param, state[field], name) for field in lazy}
