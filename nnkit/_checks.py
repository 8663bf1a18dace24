"""Argument checks. Every message names the argument, what was expected and what came."""

import math
from collections.abc import Sequence
from types import EllipsisType

import numpy as np
import torch
from torch import Tensor

from nnkit._torch import assert_async

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
WIDE_FLOATS = (torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
FP8 = torch.float8_e4m3fn


def tensor(
    name: str,
    value: Tensor,
    shape: Sequence[int | str | EllipsisType],
    *,
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """Check a dense tensor.

    In `shape`, an int is an exact size, a string is any positive size, or with a "?" at its end any size. A leading
    `...` is any number of dimensions of any size.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.is_sparse or value.is_nested:
        raise TypeError(f"{name}: expected a dense tensor, got a {'sparse' if value.is_sparse else 'nested'} one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, got one on {value.device}")
    if not _fits(value.shape, shape):
        words = ("..." if size is ... else f"{size} ≥ 1" if isinstance(size, str) else str(size) for size in shape)
        expected = ", ".join(words).replace("? ≥ 1", "")
        raise ValueError(f"{name}: expected shape [{expected}], got {list(value.shape)}")


def sequences(name: str, ids: Tensor) -> None:
    """Check integers [..., sequence], whose sequences may be empty."""
    tensor(name, ids, (...,), dtypes=INDICES)
    if ids.ndim == 0:
        raise ValueError(f"{name}: expected shape [..., sequence], got []")


def _fits(actual: Sequence[int], pattern: Sequence[int | str | EllipsisType]) -> bool:
    count, first = len(pattern), 1 if len(pattern) > 0 and pattern[0] is ... else 0
    if len(actual) < count - 1 if first else len(actual) != count:
        return False
    for back in range(first - count, 0):
        size, wanted = actual[back], pattern[back]
        if not wanted.endswith("?") and size < 1 if isinstance(wanted, str) else size != wanted:
            return False
    return True


def integer(name: str, value: int, *, low: int = 1, high: int | None = None) -> None:
    """Check an int in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
    if value < low or (high is not None and value > high):
        expected = f"at least {low}" if high is None else f"{low} to {high}"
        raise ValueError(f"{name}: expected {expected}, got {value}")


def number(
    name: str,
    value: float,
    *,
    low: float = 0.0,
    high: float = math.inf,
    open_low: bool = False,
    open_high: bool = False,
) -> None:
    """Check a finite number between `low` and `high`. An open end excludes its bound."""
    if isinstance(value, bool) or not isinstance(value, (int, float, np.floating, np.integer, torch.SymFloat)):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    open_low, open_high = open_low or low == -math.inf, open_high or high == math.inf
    if not ((value > low if open_low else value >= low) and (value < high if open_high else value <= high)):
        interval = f"{'(' if open_low else '['}{low:g}, {high:g}{')' if open_high else ']'}"
        raise ValueError(f"{name}: expected a number in {interval}, got {value}")


def sequence(name: str, items: Sequence[object], lengths: Sequence[int] | None = None) -> None:
    """Check a list or tuple with one of `lengths`, by default any but 0."""
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name}: expected a list, got {type(items).__name__}")
    if len(items) == 0 if lengths is None else len(items) not in lengths:
        expected = "at least 1" if lengths is None else " or ".join(map(str, lengths))
        raise ValueError(f"{name}: expected a length of {expected}, got {len(items)}")


def flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected True or False, got {value!r}")


def choice(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, options))}, got {value!r}")


def writable(name: str, target: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
        raise ValueError(f"{name}: expected a tensor that can be written in place, got an expanded one")


def require(holds: Tensor, message: str) -> None:
    """Raise unless every element of `holds` is True: at once on a CPU, asynchronously elsewhere."""
    if holds.device.type != "cpu" or torch.compiler.is_compiling():
        assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def checked_ids(name: str, ids: Tensor, count: int) -> Tensor:
    """Require ids in [0, count). The int64 result is safe to index with before a failure is reported."""
    ids = ids.long()
    safe = ids.clamp(0, count - 1)
    message = f"{name}: expected ids from 0 to {count - 1}"
    if ids.device.type == "cpu" and not torch.compiler.is_compiling() and not torch.equal(safe, ids):
        raise ValueError(f"{message}, got {ids[safe != ids][0]}")
    assert_async((safe == ids).all(), message)
    return safe
