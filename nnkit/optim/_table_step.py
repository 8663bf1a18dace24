"""One table's part in a step of SinkhornOptimizer. Making it changes nothing, so a step can still be called off."""

from typing import Any

import torch
from torch import Tensor

from nnkit._shards import first_row, is_distributed, local_part, rows_like
from nnkit.functional.sinkhorn.update import DROPPED_BITS, Rule, check_update_tensors
from nnkit.ops.engram.sparse_rows import check_sparse_rows, has_sparse_rows
from nnkit.ops.sinkhorn.sparse_update import LazyMomentum, StepRows, sparse_scratch, sparse_update
from nnkit.ops.sinkhorn.update import GradNorms, dense_scratch, dense_update
from nnkit.optim import _sharded as sharded

# Odd and far apart, so that no two seeds, parameters, shards or steps of a real run share their noise.
_SEED_STRIDE, _PARAMETER_STRIDE, _SHARD_STRIDE = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9


class TableStep:
    """`state` is the parameter's once this has been applied, which takes up to `scratch` more bytes."""

    def __init__(self, param: Any, index: int, group: dict[str, Any], state: dict[str, Tensor] | None) -> None:
        self.param, self.weight, is_new = param, local_part(param), not state
        if is_distributed(param):
            sharded.check_gradient(param)
        elif has_sparse_rows(param.grad):
            check_sparse_rows(param.grad)
        self.state = dict(state or _new_state(param, group["momentum_dtype"]))
        self.buffer, grad = local_part(self.state["momentum_buffer"]), sharded.local_gradient(param)
        check_update_tensors(self.weight, self.weight, self.buffer, None)

        rounding_seed = None
        if group["stochastic_rounding"] and param.dtype in DROPPED_BITS:
            stream = group["seed"] * _SEED_STRIDE + index * _PARAMETER_STRIDE + first_row(param) * _SHARD_STRIDE
            rounding_seed = self.state["step"] + stream % 2**62
        self.rule = Rule.of(group, rounding_seed)

        self.listed = None
        if has_sparse_rows(grad):
            self.lazy = _lazy_momentum(self.state, param, is_new)
            self.listed = StepRows.of(grad, self.weight, self.lazy)
            self.norms = self.listed.norms
            self.scratch = sparse_scratch(self.weight, self.listed, self.lazy, self.rule)
        else:
            # Coalescing sums repeated elements in a fixed order.
            self.grad = grad.coalesce().to_dense() if grad.is_sparse else grad
            # torch.distributed.checkpoint makes the state by such a step. Its rows need no table of scratch.
            if is_distributed(param) and is_new and not group["lr"] and not self.grad.any():
                self.weight, self.grad, self.buffer = self.weight[:0], self.grad[:0], self.buffer[:0]
            self.norms = GradNorms.of(self.grad)
            self.scratch = dense_scratch(self.weight, self.grad, self.buffer, self.rule)

    def apply(self, finite: Tensor) -> None:
        """All stays as it is if the bool scalar `finite` is False."""
        finite, shard = finite.to(self.weight.device), sharded.row_shard(self.param)
        if self.listed is None:
            settle_momentum(self.state)
            dense_update(self.weight, self.grad, self.buffer, self.rule, self.norms, finite, shard)
        else:
            sparse_update(self.weight, self.listed, self.lazy, self.rule, finite, shard)
        self.state["step"] += finite


def settle_momentum(state: dict[str, Tensor]) -> None:
    """Give the buffer the decay that it is owed. The state loses its lazy fields."""
    if "row_decay" in state:
        local_part(state["momentum_buffer"]).mul_(local_part(state.pop("row_decay")).unsqueeze(1))
        del state["row_norm"]


def _new_state(param: Tensor, momentum_dtype: torch.dtype) -> dict[str, Tensor]:
    weight = local_part(param)
    return {
        "momentum_buffer": rows_like(weight.new_zeros(weight.shape, dtype=momentum_dtype), param),
        # On the device, so that a replayed CUDA graph draws fresh rounding noise.
        "step": torch.zeros((), device=param.device, dtype=torch.int64),
    }


def _lazy_momentum(state: dict[str, Tensor], param: Tensor, is_zero: bool) -> LazyMomentum:
    """This rank's part of the state, which gains the fields that it lacks."""
    buffer = local_part(state["momentum_buffer"])
    if "row_decay" not in state:
        _, *fields = LazyMomentum.of(buffer, param, is_zero)
        state["row_decay"], state["row_norm"] = (rows_like(field, param) for field in fields)
    return LazyMomentum(buffer, local_part(state["row_decay"]), local_part(state["row_norm"]))
