"""A call's signature: all that is known of its arguments without reading a tensor's values."""

from collections.abc import Sequence
from types import FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (Tensor, nn.Parameter, float, int, bool, str, NoneType, torch.dtype)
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
    layout = _layouts.get(kinds) or _layout_of(kinds)
    parts: list[Any] = [*arguments, layout]
    try:
        for at in layout.tensors:
            tensor = parts[at]
            # Only a misaligned tensor is read from before its start, by its offset.
            shift = tensor.data_ptr() % 16
            # Quicker than the strides, which for a contiguous tensor say no more.
            strides = tensor.is_contiguous() or tensor.stride()
            parts[at] = (tensor.shape, tensor.dtype, tensor.device, strides, shift and (shift, tensor.storage_offset()))
    except RuntimeError:
        # Sparse and nested tensors lack one of these. Asking first would slow every call.
        return None
    for at in layout.floats:
        # -0.0 equals 0.0, and a kernel may store it.
        parts[at] = parts[at] or str(parts[at])
    for at in layout.others:
        value = parts[at]
        if isinstance(value, (FunctionType, nn.Module)):
            parts[at] = None
        elif type(value) is torch.Generator:
            parts[at] = value.device
        elif type(value) in (list, tuple) and (items := signature_of(value)) is not None:
            parts[at] = items
        else:
            return None
    return tuple(parts)


class _Layout:
    """The positions of each kind of argument. There is one for each list of types, so it also tells 1 from True."""

    def __init__(self, kinds: Sequence[type]) -> None:
        self.tensors = [at for at, kind in enumerate(kinds) if kind in (Tensor, nn.Parameter)]
        self.floats = [at for at, kind in enumerate(kinds) if kind is float]
        self.others = [at for at, kind in enumerate(kinds) if kind not in _PLAIN]


_layouts: dict[tuple[type, ...], _Layout] = {}


def _layout_of(kinds: tuple[type, ...]) -> _Layout:
    # A module may have a class of its own, which would keep its weights alive here.
    kinds = tuple(FunctionType if issubclass(kind, nn.Module) else kind for kind in kinds)
    return _layouts.get(kinds) or _layouts.setdefault(kinds, _Layout(kinds))
