"""A step's first pass. Unlike Triton's, it leaves all of the first round to `step`."""

import torch
from torch import Tensor

from nnkit.kernels.tilelang.sinkhorn.momentum_update import update_rows


def advance(
    direction: Tensor,
    grad: Tensor | None,
    grad_norm: Tensor,
    buffer: Tensor,
    finite: Tensor,
    sure: Tensor,
    beta: float,
    nesterov: bool,
    eps: float,
    ids: Tensor | None,
    row_decay: Tensor | None,
    row_norm: Tensor,
    momentum_norm: Tensor,
    sure_sums: Tensor,
) -> None:
    # The compiler takes two operands to be apart.
    grad = None if grad is not None and grad.data_ptr() == direction.data_ptr() else grad
    sparse = {} if ids is None else {"ids": ids, "row_decay": row_decay, "momentum_norm": momentum_norm}
    update_rows(grad, buffer, direction, beta, nesterov, row_norm, finite.to(torch.int32), **sparse)
