"""The momentum of the Sinkhorn step."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype

MOMENTUM_DTYPES = (torch.float32, torch.bfloat16, torch.float64)


def check_sinkhorn_momentum_update(grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool) -> None:
    check.tensor("grad", grad, (...,))
    check.tensor("momentum_buffer", momentum_buffer, grad.shape, dtypes=MOMENTUM_DTYPES, device=grad.device)
    check.writable("momentum_buffer", momentum_buffer)
    check.number("beta1", beta1, high=1.0, open_high=True)
    check.flag("nesterov", nesterov)


@torch.no_grad()
def sinkhorn_momentum_update(grad: Tensor, momentum_buffer: Tensor, beta1: float, nesterov: bool = True) -> Tensor:
    """Set M = β·M + (1 − β)·G in place, and return the float32 direction. All three have the same shape, any.

    The direction is β·M + (1 − β)·G with Nesterov and M without, from the new M before it is rounded.
    """
    check_sinkhorn_momentum_update(grad, momentum_buffer, beta1, nesterov)
    return advance(grad, momentum_buffer, float(beta1), nesterov)


def advance(
    grad: Tensor,
    momentum_buffer: Tensor,
    beta: float,
    nesterov: bool,
    finite: Tensor | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """`sinkhorn_momentum_update` of factor·grad. Unless the bool scalar `finite`, nothing changes and it gives 0."""
    fresh = (1 - beta) * grad.to(compute_dtype(grad, momentum_buffer))
    if factor is not None:
        fresh *= factor
    momentum = fresh.add(momentum_buffer, alpha=beta)
    momentum_buffer.copy_(momentum if finite is None else momentum.where(finite, momentum_buffer))
    direction = fresh.add_(momentum, alpha=beta) if nesterov else momentum
    return direction if finite is None else direction.masked_fill_(~finite, 0)
