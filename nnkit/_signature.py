"""A call's signature: all that is known of its arguments without reading a tensor's values."""

from collections.abc import Sequence
from types import FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

_CONSTANTS = frozenset({int, bool, str, NoneType, torch.dtype})
_TENSORS = frozenset({Tensor, nn.Parameter})
_MOST_KNOWN = 8192

# What has been worked out for each signature: an op's backend, or a launcher's plan.
KNOWN: dict[Any, Any] = {}


def remember(key: Any, value: Any) -> None:
    # Shapes that never come back must not fill the memory.
    if len(KNOWN) >= _MOST_KNOWN:
        KNOWN.clear()
    KNOWN[key] = value


def signature_of(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """None if an argument is of another kind, such as a sparse tensor or a subclass."""
    parts: list[Any] = []
    for value in arguments:
        kind = type(value)
        if kind in _TENSORS:
            try:
                shift = value.data_ptr() % 16
                parts += (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.device,
                    shift and (shift, value.storage_offset()),
                )
            except RuntimeError:
                # Sparse and nested tensors lack one of these. Asking first would slow every call.
                return None
        elif kind is float:
            # -0.0 equals 0.0, and a kernel may store it.
            parts.append(value or str(value))
        elif kind in _CONSTANTS:
            parts += (kind, value)
        elif kind is FunctionType or isinstance(value, nn.Module):
            parts.append(callable)
        elif kind is torch.Generator:
            parts += (kind, value.device)
        elif (kind is list or kind is tuple) and (items := signature_of(value)) is not None:
            parts += (list, items)
        else:
            return None
    return tuple(parts)
