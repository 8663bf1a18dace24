"""A call's signature: all that is known of its arguments without reading a tensor's values."""

from collections.abc import Callable, Sequence
from types import FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

PLAIN = (Tensor, nn.Parameter, float, int, bool, str, NoneType, torch.dtype)
_MOST_KNOWN = 16384
# Recording a plan costs as much as some five calls without one, which a size that seldom returns would not repay.
CALLS_BEFORE_PLAN = 16

# What has been worked out for each signature: an op's backend, or a launcher's plan.
KNOWN: dict[Any, Any] = {}


def remember(key: Any, value: Any) -> None:
    # Shapes that never come back must not fill the memory.
    if len(KNOWN) >= _MOST_KNOWN:
        KNOWN.clear()
    KNOWN[key] = value


def signature_of(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """None if an argument is of another kind, such as a sparse tensor or a subclass."""
    kinds = tuple(map(type, arguments))
    try:
        return (_readers.get(kinds) or _reader_for(kinds))(*arguments)
    except RuntimeError:
        # Sparse and nested tensors lack a part of it. Asking first would slow every call.
        return None


# For each list of types, a function that reads the signature in one expression. A loop would take twice as long.
_readers: dict[tuple[type, ...], Callable[..., Any]] = {}
# `is_contiguous` is quicker than the strides. Only a misaligned tensor is read from before its start, by its offset.
_TENSOR = "#.shape, #.dtype, #.device, #.is_contiguous() or #.stride(), #.data_ptr() % 16 and _misalignment(#)"
# -0.0 equals 0.0, and a kernel may store it.
_PARTS = dict.fromkeys(PLAIN, "#") | {Tensor: _TENSOR, nn.Parameter: _TENSOR, float: "# or str(#)"}
_PARTS |= {FunctionType: "None", torch.Generator: "#.device", list: "_items(#)", tuple: "_items(#)"}


def _reader_for(kinds: tuple[type, ...]) -> Callable[..., Any]:
    # A module may have a class of its own, which would keep its weights alive here.
    kinds = tuple([kind if kind in _PARTS or not issubclass(kind, nn.Module) else FunctionType for kind in kinds])
    if kinds not in _readers:
        names, body = [f"v{at}" for at in range(len(kinds))], "None"
        if all(kind in _PARTS for kind in kinds):
            parts = [_PARTS[kind].replace("#", name) for kind, name in zip(kinds, names, strict=True)]
            # Its first part stands for the types, and so tells 1 from True.
            body = f"(types, {', '.join(parts)})"
        scope = {"types": object(), "_misalignment": _misalignment, "_items": _items}
        _readers[kinds] = eval(f"lambda {', '.join(names)}: {body}", scope)
    return _readers[kinds]


def _misalignment(tensor: Tensor) -> tuple[int, Any]:
    return tensor.data_ptr() % 16, tensor.storage_offset()


def _items(values: Sequence[Any]) -> tuple[Any, ...]:
    if (found := signature_of(values)) is None:
        raise RuntimeError("an item has no signature")
    return found
