"""The passes before and after `orthogonalize`, over rows of a parameter. They have the launchers' signatures."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional.sinkhorn import momentum_update
from nnkit.functional.sinkhorn.update import DROPPED_BITS, descended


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


def check_muon_update(weight: Tensor, grad: Tensor, buffer: Tensor, direction: Tensor, *_: object) -> None:
    check.tensor("weight", weight, ("rows?", "width"))
    for name, tensor in (("grad", grad), ("buffer", buffer), ("direction", direction)):
        check.tensor(name, tensor, weight.shape, device=weight.device)


def muon_update(
    weight: Tensor, grad: Tensor, buffer: Tensor, direction: Tensor, factor: float, nesterov: bool, seed: int | None
) -> None:
    """Both passes with nothing between them, in place. By this op the optimizer's kernels are chosen and checked."""
    check_muon_update(weight, grad, buffer, direction)
    run_passes(advance, descend, weight, grad, buffer, direction, factor, nesterov, seed)


def run_passes(
    first: Callable[..., None],
    second: Callable[..., None],
    weight: Tensor,
    grad: Tensor,
    buffer: Tensor,
    direction: Tensor,
    factor: float,
    nesterov: bool,
    seed: int | None,
) -> None:
    """A step with a long stride and a short memory, so that an error in any term shows. A factor of 0 skips it."""
    gain = weight.new_full((), factor, dtype=compute_dtype(weight))
    is_rounded = seed is not None and weight.dtype in DROPPED_BITS
    rounding_seed = weight.new_full((), seed or 0, dtype=torch.int64) if is_rounded else None
    first(grad, buffer, direction, gain != 0, gain, 0.7, nesterov)
    second(direction, weight, 0.5 * (gain != 0).to(gain.dtype), 1.5, 0.2, rounding_seed, 3)
