"""The passes of a Sinkhorn step over listed rows of a table. Each has a kernel, and both advances share one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit.functional.sinkhorn import momentum_update
from nnkit.functional.sinkhorn.finalize import sinkhorn_finalize
from nnkit.functional.sinkhorn.step import sinkhorn_step
from nnkit.functional.sinkhorn.update import descended, row_norms

# Pieces of this many values bound the scratch, and mostly stay in a CPU's cache from one operation to the next.
_PIECE = 2**21


def piece_rows(matrix: Tensor) -> int:
    # An accelerator would spend its time on the launches of such small ones.
    return max((_PIECE if matrix.is_cpu else 32 * _PIECE) // matrix.shape[1], 1)


def _pieces(count: int, matrix: Tensor) -> Iterator[slice]:
    rows = piece_rows(matrix)
    return (slice(start, start + rows) for start in range(0, count, rows))


def _read(matrix: Tensor, sources: Tensor | None, piece: slice) -> Tensor:
    return matrix[piece] if sources is None else matrix.index_select(0, sources[piece])


def advance(
    grad: Tensor, buffer: Tensor, finite: Tensor, factor: Tensor | None, beta: float, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """Add factor·grad to the momentum if `finite`. Returns the direction and its row norms."""
    direction = grad.new_empty(grad.shape, dtype=compute_dtype(grad, buffer))
    for piece in _pieces(len(grad), grad):
        direction[piece] = momentum_update.advance(grad[piece], buffer[piece], beta, nesterov, finite, factor)
    return direction, row_norms(direction)


def advance_rows(
    grad: Tensor, ids: Tensor, buffer: Tensor, row_decay: Tensor, beta: float, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """Update the momentum of rows `ids`, and turn their `grad` into the direction. Returns the row norms of both."""
    row_norm, momentum_norm = row_decay.new_empty(len(ids)), row_decay.new_empty(len(ids))
    for piece in _pieces(len(grad), grad):
        fresh = (1 - beta) * grad[piece].to(row_decay.dtype)
        momentum = fresh.addcmul(_read(buffer, ids, piece), _read(row_decay, ids, piece).unsqueeze(1))
        buffer.index_copy_(0, ids[piece], momentum.to(buffer.dtype))
        grad[piece] = direction = fresh.add_(momentum, alpha=beta) if nesterov else momentum
        row_norm[piece] = torch.linalg.vector_norm(direction, dim=1)
        momentum_norm[piece] = torch.linalg.vector_norm(momentum, dim=1)
    return row_norm, momentum_norm


def step(
    matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, sources: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The columns' sums of squares, and the next row scales."""
    col_sumsq, row_scale = torch.zeros_like(col_scale), row_scale.clone()
    for piece in _pieces(len(row_scale), matrix):
        col_sumsq += sinkhorn_step(_read(matrix, sources, piece), row_scale[piece], col_scale, eps)[1]
    return col_sumsq, row_scale


def descend(
    matrix: Tensor,
    row_scale: Tensor,
    col_scale: Tensor,
    eps: float,
    alpha: float,
    weight: Tensor,
    lr: Tensor,
    weight_decay: float,
    rounding_seed: Tensor | None,
    sources: Tensor | None,
    targets: Tensor | None,
) -> None:
    for piece in _pieces(len(row_scale), matrix):
        balanced = sinkhorn_finalize(_read(matrix, sources, piece), row_scale[piece], col_scale, eps, alpha)
        old = _read(weight, targets, piece)
        ids = torch.arange(len(old), device=old.device) + piece.start if targets is None else targets[piece]
        updated = descended(old, ids, balanced, lr, weight_decay, rounding_seed).to(weight.dtype)
        if targets is None:
            old.copy_(updated)
        else:
            weight.index_copy_(0, ids, updated)
