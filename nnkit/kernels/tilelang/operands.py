"""How a launcher says what a kernel does with each argument.

A kernel works on rows, such as tokens. A float is a run-time argument too. Anything else is a constant of the kernel.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Operand(NamedTuple):
    role: str
    tensor: Tensor


def _operands(role: str, tensors: dict[str, Tensor | None]) -> dict[str, Any]:
    return {name: None if tensor is None else Operand(role, tensor) for name, tensor in tensors.items()}


def reads(**tensors: Tensor | None) -> dict[str, Any]:
    """Tensors with one row for each of the kernel's. None stays None, here and below."""
    return _operands("reads", tensors)


def writes(**tensors: Tensor | None) -> dict[str, Any]:
    """The kernel writes every element of its row."""
    return _operands("writes", tensors)


def updates(**tensors: Tensor | None) -> dict[str, Any]:
    """The kernel reads its row, and overwrites it."""
    return _operands("updates", tensors)


def whole(**tensors: Tensor | None) -> dict[str, Any]:
    """Tensors of any size, which the kernel indexes as one flat row."""
    return _operands("whole", tensors)


@dataclass(frozen=True)
class Sums:
    """A float32 row for each team, which starts at 0 and lasts over all the team's rows."""

    size: int


@dataclass(frozen=True)
class Number:
    """An int64 that is a run-time argument."""

    value: int


class Slot(NamedTuple):
    """What a kernel is compiled for, of one run-time argument. `size` is a row's elements."""

    role: str
    dtype: torch.dtype
    size: int = 0

    @property
    def row_bytes(self) -> int:
        return self.size * self.dtype.itemsize
