"""The passes before and after `orthogonalize`, over rows of a parameter. They have the launchers' signatures."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit.functional.sinkhorn import momentum_update
from nnkit.functional.sinkhorn.update import descended


def piece_rows(device: torch.device, width: int) -> int:
    """Pieces bound the scratch. An accelerator would spend its time on the launches of a CPU's small ones."""
    return max((2**19 if device.type == "cpu" else 2**23) // width, 1)


def _pieces(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.split(piece_rows(each.device, each.shape[1])) for each in matrices), strict=True)


def advance(
    grad: Tensor, buffer: Tensor, direction: Tensor, finite: Tensor, factor: Tensor | None, beta: float, nesterov: bool
) -> None:
    """Add factor·grad to the momentum, and fill `direction`. Unless `finite`, the momentum stays and that is 0."""
    for own, momentum, out in _pieces(grad, buffer, direction):
        out.copy_(momentum_update.advance(own, momentum, beta, nesterov, finite, factor))


def descend(
    update: Tensor,
    weight: Tensor,
    rate: Tensor,
    alpha: float,
    weight_decay: float,
    rounding_seed: Tensor | None,
    first_row: int,
) -> None:
    """weight = (1 − rate·weight_decay)·weight − rate·alpha·update. The noise is that of the rows from `first_row`."""
    for own, old in _pieces(update, weight):
        ids, step = torch.arange(len(old), device=old.device) + first_row, own.to(compute_dtype(own, old)) * alpha
        old.copy_(descended(old, ids, step, rate, weight_decay, rounding_seed))
        first_row += len(old)
