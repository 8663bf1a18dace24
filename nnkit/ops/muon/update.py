"""The passes before and after `orthogonalize`, on any backend."""

import functools
from typing import Any

import torch
from torch import Tensor

from nnkit.backend import candidate, select
from nnkit.functional.muon import update as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel
from nnkit.ops.muon.orthogonalize import size_limit


@kernel(mutates=("buffer", "direction"))
def advance(
    grad: Tensor, buffer: Tensor, direction: Tensor, finite: Tensor, factor: Tensor | None, beta: float, nesterov: bool
) -> None:
    """As its definition."""


@kernel(mutates=("weight",))
def descend(
    update: Tensor,
    weight: Tensor,
    rate: Tensor,
    alpha: float,
    weight_decay: float,
    rounding_seed: Tensor | None,
    first_row: int,
) -> None:
    """As its definition."""


@op(eager.muon_update, eager.check_muon_update)
def muon_update(backend: str, *arguments: Any) -> None:
    eager.run_passes(functools.partial(advance, backend), functools.partial(descend, backend), *arguments)


def select_step(rows: int, columns: int, *tensors: Tensor) -> str:
    """For both passes, and the iteration between them on matrices of this size."""
    return select("muon_update", tensors, size_limit(rows, columns))


def select_descent(weight: Tensor) -> str:
    """For `descend` alone, which AdamW borrows. That must still run on what the kernels decline."""
    is_narrow_on_cpu = weight.is_cpu and weight.itemsize == 2 and candidate("cpu") == "tilelang"
    return "eager" if weight.dtype == torch.float64 or is_narrow_on_cpu else select("muon_update", [weight])


def advance_rows(backend: str, *arguments: Any) -> None:
    if backend == "eager":
        eager.advance(*arguments)
    else:
        advance(backend, *arguments)


def descend_rows(backend: str, *arguments: Any) -> None:
    if backend == "eager":
        eager.descend(*arguments)
    else:
        descend(backend, *arguments)


def pass_scratch(backend: str, device: torch.device, dtype: torch.dtype, width: int, rows: int = 2**62) -> int:
    """A bound on the bytes that either pass takes over so many rows. The eager rounding noise is hashed in int64."""
    values = min(rows, eager.piece_rows(device, width)) * width
    return 15 * max(dtype.itemsize, 4) * values if backend == "eager" else 0
