"""Sinkhorn-balanced momentum, for tables whose rows are tokens or n-grams.

The primitives work on U = diag(row_scale)·matrix·diag(col_scale). None is differentiable.
"""

import math

import torch
from torch import Tensor

from nnkit.functional import _checks as check
from nnkit.functional._precision import compute_dtype
from nnkit.functional._values import require

MOMENTUM_DTYPES = (torch.float32, torch.bfloat16, torch.float64)
_NOT_FINITE = "grad: expected finite rows, got one whose norm is NaN or infinite"
_LOW_32_BITS = 2**32 - 1


def _check_table(name: str, table: Tensor, dtypes: tuple[torch.dtype, ...] = check.FLOATS) -> None:
    check.tensor(name, table, (..., "width"), dtypes=dtypes)
    if table.ndim != 2:
        raise ValueError(f"{name}: expected a matrix [rows, width], got shape {list(table.shape)}")


def _check_writable(name: str, target: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
        raise ValueError(f"{name}: expected a tensor that can be written in place, got an expanded one")


def check_sinkhorn_momentum_update(grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool) -> None:
    _check_table("grad", grad)
    check.tensor("momentum_buffer", momentum_buffer, grad.shape, dtypes=MOMENTUM_DTYPES, device=grad.device)
    _check_writable("momentum_buffer", momentum_buffer)
    check.number("beta1", beta1, high=1.0, open_high=True)
    check.flag("nesterov", nesterov)


@torch.no_grad()
def sinkhorn_momentum_update(grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool = True) -> Tensor:
    """Set M = β·M + (1 − β)·G in place, and return the float32 direction [rows, width].

    The direction is β·M + (1 − β)·G with Nesterov and M without, from the new M before it is rounded.
    """
    check_sinkhorn_momentum_update(grad, momentum_buffer, beta1, nesterov)
    dtype = compute_dtype(grad, momentum_buffer)
    fresh = (1 - beta1) * grad.to(dtype)
    momentum = fresh.add(momentum_buffer, alpha=beta1)
    momentum_buffer.copy_(momentum)
    return fresh.add_(momentum, alpha=beta1) if nesterov else momentum


def _check_scaled_matrix(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> None:
    _check_table("matrix", matrix)
    check.tensor("row_scale", row_scale, matrix.shape[:1], dtypes=check.WIDE_FLOATS, device=matrix.device)
    check.tensor("col_scale", col_scale, matrix.shape[1:], dtypes=check.WIDE_FLOATS, device=matrix.device)
    check.number("eps", eps, open_low=True)


def _unit_rows(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """U with each row divided by (its norm + eps), and those norms."""
    scaled = matrix.to(compute_dtype(matrix, row_scale, col_scale)) * row_scale.unsqueeze(1) * col_scale
    row_norm = torch.linalg.vector_norm(scaled, dim=1)
    return scaled.div_((row_norm + eps).unsqueeze(1)), row_norm


def check_sinkhorn_step(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> None:
    _check_scaled_matrix(matrix, row_scale, col_scale, eps)
    _check_writable("row_scale", row_scale)


@torch.no_grad()
def sinkhorn_step(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Divide row_scale in place by (U's row norms + eps).

    Returns those norms [rows], and each column's sum of squares [width] under the new row_scale.
    """
    check_sinkhorn_step(matrix, row_scale, col_scale, eps)
    unit, row_norm = _unit_rows(matrix, row_scale, col_scale, eps)
    row_scale.div_(row_norm + eps)
    return row_norm, unit.square_().sum(0)


def check_sinkhorn_finalize(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor | None
) -> None:
    _check_scaled_matrix(matrix, row_scale, col_scale, eps)
    check.number("alpha", alpha, low=-math.inf)
    if out is not None:
        check.tensor("out", out, matrix.shape, device=matrix.device)
        _check_writable("out", out)


@torch.no_grad()
def sinkhorn_finalize(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor | None = None
) -> Tensor:
    """alpha·U with each row divided by (its norm + eps), in float32 or in `out`, which may be `matrix`."""
    check_sinkhorn_finalize(matrix, row_scale, col_scale, eps, alpha, out)
    result = _unit_rows(matrix, row_scale, col_scale, eps)[0].mul_(alpha)
    return result if out is None else out.copy_(result)


def check_update_settings(
    lr: float | Tensor,
    momentum: float,
    nesterov: bool,
    steps: int,
    tau: float,
    gamma: float,
    eps: float,
    weight_decay: float,
) -> None:
    if isinstance(lr, Tensor):
        check.tensor("lr", lr, (1,) * lr.ndim)
    else:
        check.number("lr", lr)
    check.number("momentum", momentum, high=1.0, open_high=True)
    check.flag("nesterov", nesterov)
    check.integer("steps", steps)
    if steps % 2 == 0:
        raise ValueError(f"steps: expected an odd number, so that balancing ends on the rows, got {steps}")
    check.number("tau", tau)
    check.number("gamma", gamma)
    check.number("eps", eps, open_low=True)
    check.number("weight_decay", weight_decay)


def check_update_tensors(weight: Tensor, grad: Tensor, momentum_buffer: Tensor, rounding_seed: Tensor | None) -> None:
    _check_table("weight", weight)
    _check_writable("weight", weight)
    check.tensor("grad", grad, weight.shape, device=weight.device)
    check.tensor("momentum_buffer", momentum_buffer, weight.shape, dtypes=MOMENTUM_DTYPES, device=weight.device)
    _check_writable("momentum_buffer", momentum_buffer)
    if rounding_seed is not None:
        check.tensor("rounding_seed", rounding_seed, (), dtypes=(torch.int64,), device=weight.device)
        if weight.dtype != torch.bfloat16:
            raise TypeError(f"weight: expected torch.bfloat16 when rounding_seed is given, got {weight.dtype}")


def check_gradient_values(grad: Tensor) -> None:
    """On a CPU, refuse a gradient that is not finite before it reaches the momentum."""
    if grad.is_cpu:
        require(torch.linalg.vector_norm(grad, dim=-1, dtype=compute_dtype(grad)).isfinite(), _NOT_FINITE)


def require_finite(row_norm: Tensor) -> None:
    # One NaN would mask every row from here on, and training would stall unseen.
    require(row_norm.isfinite(), _NOT_FINITE)


def initial_row_scale(row_norm: Tensor, tau: float) -> Tensor:
    """1 for a row whose norm exceeds tau times the mean, else 0."""
    require_finite(row_norm)
    return (row_norm > tau * row_norm.mean()).to(row_norm.dtype)


def next_col_scale(col_scale: Tensor, col_sumsq: Tensor, eps: float) -> Tensor:
    # An empty column's scale would overflow within a few rounds.
    return (col_scale / (col_sumsq.sqrt() + eps)).where(col_sumsq > 0, 0.0)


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


def _round_stochastically(table: Tensor, rows: Tensor, seed: Tensor) -> Tensor:
    """Round float32 to bfloat16, up with a probability equal to the fraction that is dropped."""
    columns = torch.arange(table.shape[1], device=table.device)
    key = _scramble(_scramble(seed & _LOW_32_BITS) ^ ((seed >> 32) & _LOW_32_BITS))
    row_key = _scramble(_scramble(rows & _LOW_32_BITS) ^ key)
    noise = (_scramble(row_key.unsqueeze(1) ^ columns) & 0xFFFF).int()
    rounded = ((table.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    return rounded.where(table.isfinite(), table).bfloat16()


def descended(
    weight: Tensor, ids: Tensor, balanced: Tensor, lr: float | Tensor, weight_decay: float, rounding_seed: Tensor | None
) -> Tensor:
    """The new values of `weight`, which holds the rows `ids` of a table."""
    dtype = compute_dtype(weight, balanced)
    rate = rate_on(weight.device, lr, dtype)
    updated = weight.to(dtype) * (1 - rate * weight_decay) - rate * balanced
    return updated if rounding_seed is None else _round_stochastically(updated.float(), ids, rounding_seed)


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
) -> None:
    """One optimizer step, in place on `weight` [rows, width] and `momentum_buffer`.

    Rows of the momentum direction whose norm is at most tau times the mean are zeroed. Then rows and
    columns are normalised in turn, `steps` times in all, which gives U:

        weight = (1 − lr·weight_decay)·weight − gamma·lr·√width·U

    With `rounding_seed`, an int64 scalar tensor, a bfloat16 weight is rounded stochastically.
    """
    check_update_settings(lr, momentum, nesterov, steps, tau, gamma, eps, weight_decay)
    check_update_tensors(weight, grad, momentum_buffer, rounding_seed)
    check_gradient_values(grad)
    direction = sinkhorn_momentum_update(grad, momentum_buffer, momentum, nesterov)
    row_scale = initial_row_scale(torch.linalg.vector_norm(direction, dim=1), tau)
    col_scale = direction.new_ones(direction.shape[1])
    for _ in range(steps // 2):
        col_scale = next_col_scale(col_scale, sinkhorn_step(direction, row_scale, col_scale, eps)[1], eps)
    balanced = sinkhorn_finalize(direction, row_scale, col_scale, eps, gamma * math.sqrt(weight.shape[1]))
    ids = torch.arange(weight.shape[0], device=weight.device)
    weight.copy_(descended(weight, ids, balanced, lr, weight_decay, rounding_seed))
