"""Sinkhorn-balanced momentum, for tables whose rows are tokens or n-grams."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional.sinkhorn.finalize import sinkhorn_finalize
from nnkit.functional.sinkhorn.momentum_update import MOMENTUM_DTYPES, advance
from nnkit.functional.sinkhorn.step import check_table, next_col_scale, sinkhorn_step

# The bits of a float32 that each 16-bit dtype lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_LOW_32_BITS = 2**32 - 1


class Rule(NamedTuple):
    """A step's settings, in the order of `sinkhorn_update`."""

    lr: float | Tensor
    momentum: float
    nesterov: bool
    steps: int
    tau: float
    gamma: float
    eps: float
    weight_decay: float
    rounding_seed: Tensor | None

    @classmethod
    def of(cls, group: dict[str, Any], rounding_seed: Tensor | None = None) -> "Rule":
        """That of an optimizer's group."""
        return cls._make([*(group[name] for name in cls._fields[:-1]), rounding_seed])


def check_rate(lr: float | Tensor) -> None:
    if isinstance(lr, Tensor):
        check.tensor("lr", lr, (1,) * lr.ndim)
    else:
        check.number("lr", lr)


def check_rule(rule: Rule) -> None:
    check_rate(rule.lr)
    check.number("momentum", rule.momentum, high=1.0, open_high=True)
    check.flag("nesterov", rule.nesterov)
    check.integer("steps", rule.steps)
    if rule.steps % 2 == 0:
        raise ValueError(f"steps: expected an odd number, so that balancing ends on the rows, got {rule.steps}")
    check.number("tau", rule.tau)
    check.number("gamma", rule.gamma)
    check.number("eps", rule.eps, open_low=True)
    check.number("weight_decay", rule.weight_decay)


def check_update_tensors(weight: Tensor, grad: Tensor, momentum_buffer: Tensor, rounding_seed: Tensor | None) -> None:
    check_table("weight", weight)
    check.writable("weight", weight)
    check.tensor("grad", grad, weight.shape, device=weight.device)
    check.tensor("momentum_buffer", momentum_buffer, weight.shape, dtypes=MOMENTUM_DTYPES, device=weight.device)
    check.writable("momentum_buffer", momentum_buffer)
    if rounding_seed is not None:
        check.tensor("rounding_seed", rounding_seed, (), dtypes=(torch.int64,), device=weight.device)
        if weight.dtype not in DROPPED_BITS:
            raise TypeError(f"weight: expected a 16-bit dtype when rounding_seed is given, got {weight.dtype}")


def check_sinkhorn_update(weight: Tensor, grad: Tensor, momentum_buffer: Tensor, *settings: Any) -> None:
    check_rule(rule := Rule(*settings))
    check_update_tensors(weight, grad, momentum_buffer, rule.rounding_seed)


def row_norms(table: Tensor) -> Tensor:
    """Unrounded. If a gradient's are finite, so is all that a step makes of it."""
    return torch.linalg.vector_norm(table, dim=1, dtype=compute_dtype(table))


def rate_on(device: torch.device, lr: float | Tensor, dtype: torch.dtype) -> Tensor:
    """The learning rate as a scalar tensor. A product takes a host scalar without waiting, as a copy would not."""
    if isinstance(lr, Tensor):
        lr = lr.reshape(()).to(lr.device if lr.is_cpu else device, dtype)
    return torch.ones((), device=device, dtype=dtype) * lr


def _scramble(bits: Tensor) -> Tensor:
    """A bijective hash of 32-bit values held in int64. The multiplier keeps products below 2⁶³."""
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return bits ^ (bits >> 16)


def _round_stochastically(table: Tensor, rows: Tensor, seed: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 to 16 bits, up with a probability equal to the fraction that is dropped."""
    columns, spacing = torch.arange(table.shape[1], device=table.device), 2 ** DROPPED_BITS[dtype]
    key = _scramble(_scramble(seed & _LOW_32_BITS) ^ ((seed >> 32) & _LOW_32_BITS))
    row_key = _scramble(_scramble(rows & _LOW_32_BITS) ^ key)
    noise = (_scramble(row_key.unsqueeze(1) ^ columns) & (spacing - 1)).int()

    def rounded(values: Tensor) -> Tensor:
        return ((values.view(torch.int32) + noise) & -spacing).view(torch.float32).where(values.isfinite(), values)

    if dtype == torch.bfloat16:
        return rounded(table).to(dtype)
    # float16's subnormals are spaced as its lowest normal numbers are, so they are rounded among those.
    tiny = torch.finfo(dtype).tiny
    lift = torch.where(table < 0, -tiny, tiny).float() * (table.abs() < tiny)
    return (rounded(table + lift) - lift).to(dtype)


def seed_or_checksum(rounding_seed: Tensor | None, weight: Tensor, grad: Tensor) -> Tensor | None:
    """A seed for a 16-bit weight that comes without one. It changes from step to step, as the inputs do."""
    if rounding_seed is not None or weight.dtype not in DROPPED_BITS:
        return rounding_seed
    # Sums of integers wrap alike in any order.
    weights, grads = weight.view(torch.int16).sum(dtype=torch.int16), grad[:, 0].float().view(torch.int32).sum()
    return weights + (grads << 16)


def descended(
    weight: Tensor, ids: Tensor, balanced: Tensor, rate: Tensor, weight_decay: float, rounding_seed: Tensor | None
) -> Tensor:
    """The new values of `weight`, which holds the rows `ids` of a table."""
    updated = weight.to(compute_dtype(weight, balanced)) * (1 - rate * weight_decay) - rate * balanced
    return (
        updated if rounding_seed is None else _round_stochastically(updated.float(), ids, rounding_seed, weight.dtype)
    )


@torch.no_grad()
def sinkhorn_update(
    weight: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor,
    lr: float | Tensor,
    *,
    momentum: float = 0.95,
    nesterov: bool = True,
    steps: int = 11,
    tau: float = 1e-3,
    gamma: float = 0.18,
    eps: float = 1e-20,
    weight_decay: float = 0.0,
    rounding_seed: Tensor | None = None,
) -> Tensor:
    """One optimizer step, in place on `weight` [rows, width] and `momentum_buffer`.

    Rows of the momentum direction whose norm is at most tau times the mean are zeroed. Then rows and
    columns are normalised in turn, `steps` times in all, which gives U:

        weight = (1 − lr·weight_decay)·weight − gamma·lr·√width·U

    A 16-bit weight is rounded stochastically, by the int64 scalar tensor `rounding_seed` or else a checksum.

    Returns a bool scalar: whether the gradient's rows have finite norms. If not, nothing has changed.
    """
    settings = (lr, momentum, nesterov, steps, tau, gamma, eps, weight_decay, rounding_seed)
    check_sinkhorn_update(weight, grad, momentum_buffer, *settings)
    finite, rounding_seed = row_norms(grad).sum() < math.inf, seed_or_checksum(rounding_seed, weight, grad)
    direction = advance(grad, momentum_buffer, momentum, nesterov, finite)
    row_norm = row_norms(direction)
    row_scale = (row_norm > tau * row_norm.mean()).to(row_norm.dtype)
    col_scale = direction.new_ones(direction.shape[1])
    for _ in range(steps // 2):
        col_scale = next_col_scale(col_scale, sinkhorn_step(direction, row_scale, col_scale, eps)[1], eps)
    balanced = sinkhorn_finalize(direction, row_scale, col_scale, eps, gamma * math.sqrt(weight.shape[1]))
    ids = torch.arange(weight.shape[0], device=weight.device)
    rate = rate_on(weight.device, lr, compute_dtype(weight, balanced)) * finite
    weight.copy_(descended(weight, ids, balanced, rate, weight_decay, rounding_seed))
    return finite
