"""Cases of the optimizer's ops. A table has a row for each token."""

from typing import Any

import torch
from torch import Tensor

from nnkit._diagnose.case import ODD_WIDTH, Arguments, Case, Maker
from nnkit.functional.engram.lookup import sum_by_slot
from nnkit.functional.sinkhorn.update import DROPPED_BITS, Rule, row_norms, sinkhorn_update
from nnkit.ops.engram.sparse_rows import merge_listed
from nnkit.ops.sinkhorn.sparse_update import LazyMomentum, StepRows, sparse_update
from nnkit.ops.sinkhorn.update import select_update


def table(make: Maker, width: int, dtype: torch.dtype | None = None) -> Tensor:
    return make.normal(make.tokens, width, dtype=dtype or make.dtype)


def momentum_inputs(
    make: Maker, width: int, momentum_dtype: torch.dtype = torch.float32, nesterov: bool = True
) -> Arguments:
    buffer = table(make, width, momentum_dtype)
    return {"grad": table(make, width), "momentum_buffer": buffer, "beta1": 0.9, "nesterov": nesterov}


def scaled_inputs(make: Maker, width: int, masked: bool = False) -> Arguments:
    row_scale = make.uniform(make.tokens, low=0.5, high=2.0)
    if masked:
        row_scale[1::3] = 0
    return {
        "matrix": table(make, width),
        "row_scale": row_scale,
        "col_scale": make.uniform(width, low=0.5, high=2.0),
        "eps": 1e-20,
    }


def finalize_inputs(make: Maker, **sizes: Any) -> Arguments:
    return scaled_inputs(make, **sizes) | {"alpha": 3.0}


def update_inputs(
    make: Maker, width: int, momentum_dtype: torch.dtype = torch.float32, masked: bool = False, **settings: Any
) -> Arguments:
    grad, buffer = table(make, width), table(make, width, momentum_dtype)
    if masked:
        grad[1::3], buffer[1::3] = 0, 0
    return {"weight": table(make, width), "grad": grad, "momentum_buffer": buffer, "lr": 0.5, **settings}


def sparse_inputs(make: Maker, width: int, **settings: Any) -> Arguments:
    """Some rows are listed several times. Of the others, some coast and some have no momentum."""
    buffer = table(make, width, torch.float32)
    buffer[1::3] = 0
    return {
        "weight": table(make, width),
        "ids": make.integers(make.tokens, high=max(make.tokens, 1)),
        "values": table(make, width),
        "buffer": buffer,
        "row_decay": make.uniform(make.tokens, low=0.25),
        **settings,
    }


def _rule(weight: Tensor, steps: int = 11, weight_decay: float = 0.0) -> Rule:
    seed = weight.new_full((), 7, dtype=torch.int64) if weight.dtype in DROPPED_BITS else None
    return Rule(0.5, 0.95, True, steps, 1e-3, 0.18, 1e-20, weight_decay, seed)


def sparse_step(
    weight: Tensor, ids: Tensor, values: Tensor, buffer: Tensor, row_decay: Tensor, **settings: Any
) -> tuple[Tensor, Tensor]:
    """What an optimizer does with a gradient of `values` at `ids`. Returns the momentum and its row norms."""
    state, rule = LazyMomentum(buffer, row_decay, row_norms(buffer) * row_decay), _rule(weight, **settings)
    backend = select_update(weight, values, buffer)
    touched, sums = merge_listed(backend, ids, values, len(weight))
    listed = StepRows.of(backend, touched, sums, state, rule.tau / len(weight), False)
    sparse_update(backend, weight, listed, state, rule, listed.norms.total.isfinite(), None)
    return buffer * row_decay.unsqueeze(1), state.row_norm


def dense_step(
    weight: Tensor, ids: Tensor, values: Tensor, buffer: Tensor, row_decay: Tensor, **settings: Any
) -> tuple[Tensor, Tensor]:
    momentum = buffer * row_decay.unsqueeze(1)
    sinkhorn_update(weight, sum_by_slot(values, ids, len(weight)), momentum, **_rule(weight, **settings)._asdict())
    return momentum, row_norms(momentum)


# The aligned width is that of an Engram table's rows.
ODD, ALIGNED = {"width": ODD_WIDTH}, {"width": 256}
MASKED: Arguments = ODD | {"masked": True}

CASES = [
    Case("sinkhorn_momentum_update", momentum_inputs, ODD, ALIGNED, mutates=("momentum_buffer",)),
    Case("sinkhorn_step", scaled_inputs, MASKED, ALIGNED, mutates=("row_scale",)),
    Case("sinkhorn_finalize", finalize_inputs, MASKED, ALIGNED),
    Case(
        "sinkhorn_update",
        update_inputs,
        MASKED | {"steps": 3, "weight_decay": 0.1},
        ALIGNED,
        mutates=("weight", "momentum_buffer"),
    ),
]

SPARSE_STEP = Case(
    "sinkhorn_update",
    sparse_inputs,
    ODD | {"steps": 5, "weight_decay": 0.1},
    ALIGNED,
    mutates=("weight",),
    private=(sparse_step, dense_step),
    known_as="SinkhornOptimizer.sparse",
)
