"""An optimizer's state dict: what it holds beyond torch's, and how one is checked and read."""

import io
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._shards import first_row, is_distributed, local_part
from nnkit.functional.sinkhorn.momentum_update import MOMENTUM_DTYPES
from nnkit.optim._sharded import copy_for
from nnkit.optim._steps import LAZY_FIELDS, MOMENTS, rule_of

# Version 1 had no lazy decay. Version 2 saved `momentum_dtype` as a torch.dtype.
FORMAT_VERSION = 3
# pickle takes up to 4 GiB in one value, and may write a byte as two.
_MOST_PACKED_ROWS = 2**27 + 2**26
_Packed = tuple[Tensor, dict[str, Tensor]]
_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in MOMENTUM_DTYPES}


def python_numbers(group: dict[str, Any]) -> dict[str, Any]:
    """The settings that are NumPy's numbers, as Python's. `torch.load` refuses the former."""
    numpy = {name: value for name, value in group.items() if isinstance(value, np.generic | np.ndarray)}
    return {name: value.item() for name, value in numpy.items() if value.size == 1}


def keeps_lazy_fields(param: Tensor, states: dict[Tensor, dict[str, Tensor]]) -> bool:
    """Whether `saved_group` can hold this parameter's. Those of a shard would not load into another layout."""
    rows = sum(len(each) for each, state in states.items() if "row_decay" in state and not is_distributed(each))
    return not is_distributed(param) and rows <= _MOST_PACKED_ROWS


def saved_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A host table's lazy fields may be on a GPU. They are saved from the CPU, as the rest of its state is."""
    if "row_decay" not in state or state["row_decay"].is_cpu or not state["momentum_buffer"].is_cpu:
        return state
    return state | {field: state[field].cpu() for field in LAZY_FIELDS}


def saved_group(group: dict[str, Any], states: dict[int, dict[str, Tensor]]) -> dict[str, Any]:
    """One of torch's packed groups, in the types that torch.distributed.checkpoint takes.

    That loads only the keys which a fresh optimizer has, and fails on one that an older checkpoint lacks. So the lazy
    fields can get no key of their own there. A copy of them is packed with the name of the momentum's dtype instead,
    as bytes, which it stores whole. It may hand the tables back in another order, so each copy bears checksums.
    """
    group = group | python_numbers(group) | {"format_version": FORMAT_VERSION}
    if rule_of(group) == "adamw":
        return group
    packed: str | bytes = _DTYPE_NAMES[group["momentum_dtype"]]
    own = [states[key] for key in group["params"] if "row_decay" in states.get(key, ())]
    if lazy := [(_checksums(each["momentum_buffer"]), {field: each[field] for field in LAZY_FIELDS}) for each in own]:
        torch.save((packed, lazy), file := io.BytesIO())
        packed = file.getvalue()
    return group | {"momentum_dtype": packed}


def loaded_groups(groups: list[dict[str, Any]], saved: dict[str, Any]) -> tuple[list[dict[str, Any]], list[_Packed]]:
    """The settings of a state dict that suits the optimizer's `groups`, and the lazy fields packed among them."""
    versions = {group.get("format_version") for group in saved.get("param_groups", [{}])}
    if not versions or not versions <= set(range(1, FORMAT_VERSION + 1)):
        found = "none, so another optimizer saved it" if None in versions else ", ".join(map(str, versions))
        raise ValueError(f"state_dict: expected a format version up to {FORMAT_VERSION}, got {found}")
    _check_names(groups, saved["param_groups"])
    rules, saved_rules = ([rule_of(group) for group in each] for each in (groups, saved["param_groups"]))
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
    if sizes != saved_sizes:
        raise ValueError(f"state_dict: expected groups of {sizes} parameters, got {saved_sizes}")
    if rules != saved_rules:
        raise ValueError(f"state_dict: expected groups with the rules {rules}, got {saved_rules}")
    loaded, packed = [], []
    for own, group in zip(groups, saved["param_groups"], strict=True):
        names = {"param_names": own["param_names"]} if "param_names" in own and "rule" in own else {}
        loaded.append(group | python_numbers(group) | names | {"format_version": FORMAT_VERSION})
        if rule_of(group) != "adamw":
            loaded[-1]["momentum_dtype"], lazy = _unpacked(group)
            packed += lazy
    return loaded, packed


def loaded_state(
    groups: list[dict[str, Any]], current: dict[Tensor, Any], saved: dict[str, Any], packed: list[_Packed]
) -> dict[Tensor, dict[str, Tensor]]:
    """Check a state dict's state against the parameters, and copy it to their devices."""
    loaded = {}
    for group, theirs in zip(groups, saved["param_groups"], strict=True):
        for param, key in zip(group["params"], theirs["params"], strict=True):
            if state := saved["state"].get(key):
                own, rule = (f"state_dict, parameter {key}", state, param, current.get(param, {})), rule_of(group)
                lazy = packed if rule == "sinkhorn" else []
                loaded[param] = _copied_moments(*own) if rule == "adamw" else _copied(*own, lazy)
    return loaded


def _check_names(*both: list[dict[str, Any]]) -> None:
    """State goes to the parameters by their order. Names that all differ are those of a model with another prefix."""
    own, saved = ([name for group in each if "rule" in group for name in group.get("param_names", ())] for each in both)
    if own != saved and not set(own).isdisjoint(saved):
        expected, found = next(pair for pair in itertools.zip_longest(own, saved) if pair[0] != pair[1])
        raise ValueError(
            f"state_dict: expected the state of {expected} next, got that of {found}. "
            "Build the optimizer with the same overrides, frozen parameters and calls of add_param_group"
        )


def _checksums(buffer: Tensor) -> Tensor:
    """One for each row. They survive a load into momentum of another dtype."""
    return buffer[:, :4].bfloat16().view(torch.int16).sum(1, dtype=torch.int16).cpu()


def _take_lazy_fields(buffer: Tensor, packed: list[_Packed]) -> dict[str, Tensor]:
    """Those that were saved with this buffer, as far as this rank's rows show. They leave the list."""
    start, own = first_row(buffer), local_part(buffer)
    for position, (checksums, fields) in enumerate(packed):
        if len(checksums) == len(buffer) and torch.equal(checksums[start : start + len(own)], _checksums(own)):
            del packed[position]
            return fields
    return {}


def _unpacked(group: dict[str, Any]) -> tuple[Any, list[_Packed]]:
    """A saved group's momentum dtype, and its tables' lazy fields."""
    name = group["momentum_dtype"]
    lazy: list[_Packed] = []
    if isinstance(name, bytes):
        name, lazy = torch.load(io.BytesIO(name), map_location="cpu", weights_only=True)
    return next((dtype for dtype, known in _DTYPE_NAMES.items() if known == name), name), lazy


def _copied(
    name: str, state: Any, param: Tensor, current: dict[str, Tensor], packed: list[_Packed]
) -> dict[str, Tensor]:
    check.tensor(f"{name}, momentum_buffer", state.get("momentum_buffer"), param.shape, dtypes=MOMENTUM_DTYPES)
    check.tensor(f"{name}, step", state.get("step"), (), dtypes=(torch.int64,))
    if not state.keys() & LAZY_FIELDS:
        state = state | _take_lazy_fields(state["momentum_buffer"], packed)
    lazy = LAZY_FIELDS if state.keys() & LAZY_FIELDS else ()
    for field in lazy:
        check.tensor(f"{name}, {field}", state.get(field), param.shape[:1], dtypes=check.WIDE_FLOATS)
    return _copies(name, state, param, current, ("momentum_buffer", "step", *lazy))


def _copied_moments(name: str, state: Any, param: Tensor, current: dict[str, Tensor]) -> dict[str, Tensor]:
    for field in MOMENTS:
        check.tensor(f"{name}, {field}", state.get(field), param.shape, dtypes=check.WIDE_FLOATS)
    check.tensor(f"{name}, step", state.get("step"), (), dtypes=(torch.float32,))
    return _copies(name, state, param, current, ("step", *MOMENTS))


def _copies(
    name: str, state: Any, param: Tensor, current: dict[str, Tensor], fields: tuple[str, ...]
) -> dict[str, Tensor]:
    copied = {}
    for field in fields:
        if field == "step":
            copied[field] = state[field].to(param.device, copy=True)
        else:
            # torch.distributed.checkpoint fills a shard's own tensors, which a copy would double.
            is_own = is_distributed(param) and state[field] is current.get(field)
            copied[field] = state[field] if is_own else copy_for(param, state[field], name)
    return copied
