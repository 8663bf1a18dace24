"""What an update rule gives an optimizer, and what the rules share."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit._shards import is_distributed, local_part, rows_like
from nnkit.functional.sinkhorn.update import DROPPED_BITS, rate_on
from nnkit.modules._host_memory import empty_beside
from nnkit.ops.engram.sparse_rows import check_sparse_rows, has_sparse_rows
from nnkit.optim import _sharded as sharded
from nnkit.optim._replicas import Replicas

MOMENTS = ("exp_avg", "exp_avg_sq")
LAZY_FIELDS = ("row_decay", "row_norm")
# On an accelerator, tensors of up to 1 MiB come from a pool of their own.
_SMALL_POOL = (2**20,) * 8
# Odd and far apart, so that no two seeds, parameters, shards or steps of a real run share their noise.
_SEED_STRIDE, _PARAMETER_STRIDE, _SHARD_STRIDE = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9


def rule_of(group: dict[str, Any]) -> str:
    # SinkhornOptimizer's groups name none: torch.distributed.checkpoint fails on a key that a saved group lacks.
    return group.get("rule", "sinkhorn")


class Entry(NamedTuple):
    """A parameter that has a gradient, and its position in the optimizer. Before its first step, `state` is empty."""

    param: Any
    position: int
    group: dict[str, Any]
    rate: float | Tensor
    state: dict[str, Tensor]

    def gradient(self) -> Tensor:
        """This rank's part, checked."""
        if is_distributed(self.param):
            sharded.check_gradient(self.param)
        elif has_sparse_rows(self.param.grad):
            check_sparse_rows(self.param.grad)
        return sharded.local_gradient(self.param)

    def zeros(self, dtype: torch.dtype) -> Tensor:
        """New state, laid out as the parameter is."""
        weight = local_part(self.param)
        return rows_like(empty_beside(weight, dtype).zero_(), self.param)

    def working_state(self) -> dict[str, Tensor]:
        """A copy of the dict, or a new one for the group's rule."""
        if self.state:
            return dict(self.state)
        if rule_of(self.group) == "adamw":
            weight = local_part(self.param)
            step = torch.zeros((), dtype=torch.float32, device=weight.device)
            return {"step": step, **{name: self.zeros(compute_dtype(weight)) for name in MOMENTS}}
        return {
            "momentum_buffer": self.zeros(self.group["momentum_dtype"]),
            # On the device, so that a replayed CUDA graph draws fresh rounding noise.
            "step": torch.zeros((), device=self.param.device, dtype=torch.int64),
        }

    def rounding_seed(self, step: Tensor, shard: int = 0) -> Tensor | None:
        if not (self.group["stochastic_rounding"] and self.param.dtype in DROPPED_BITS):
            return None
        stream = self.group["seed"] * _SEED_STRIDE + self.position * _PARAMETER_STRIDE + shard * _SHARD_STRIDE
        return step.long() + stream % 2**62


def dense(grad: Tensor) -> Tensor:
    # Coalescing sums repeated elements in a fixed order.
    return grad.coalesce().to_dense() if grad.is_sparse else grad


def check_rounding(group: dict[str, Any]) -> None:
    check.flag("stochastic_rounding", group["stochastic_rounding"])
    check.integer("seed", group["seed"], low=0)


def take_scratch(device: torch.device, size: int) -> list[Tensor]:
    """Once these are freed, torch's allocator has so many bytes at hand for the current stream."""
    return [torch.empty(each, dtype=torch.uint8, device=device) for each in (size, *_SMALL_POOL)]


class Steps:
    """One rule's part in a step. Making it changes nothing, so the step can still be called off."""

    def __init__(self, entries: list[Entry], replicas: Replicas) -> None:
        # For each parameter: a tensor with the norm of this rank's gradient, and the state after `apply`.
        self.gradients: dict[Tensor, Tensor] = {}
        self.states: dict[Tensor, dict[str, Tensor]] = {}
        # The bytes that `apply` takes on a device, at one time or another.
        self.scratch: list[tuple[torch.device, int]] = []

    @staticmethod
    def check_settings(group: dict[str, Any]) -> None:
        raise NotImplementedError

    @staticmethod
    def check_parameter(name: str, param: Tensor, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def surrounding(self) -> list[AbstractContextManager[None]]:
        """Entered once the step can no longer be called off, and left when all of it has been launched."""
        return []

    def branch_off(self) -> None:
        """Comes before any rule's `apply`. What this rule runs on another stream need wait for nothing later."""

    def apply(self, finite: Tensor, factor: Tensor | None) -> None:
        """Step on the gradients times the scalar `factor`. All stays as it is if the bool scalar `finite` is False."""
        raise NotImplementedError


class Rates(dict[Any, Tensor]):
    """The groups' rates as kernels read them, each made once for a step. In a skipped step they are 0."""

    def __init__(self, finite: Tensor) -> None:
        self.finite = finite

    def of(self, entry: Entry, weight: Tensor) -> Tensor:
        if (key := (id(entry.group), weight.device, compute_dtype(weight))) not in self:
            self[key] = rate_on(weight.device, entry.rate, key[2]) * self.finite.to(weight.device)
        return self[key]
