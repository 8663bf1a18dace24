"""The rows of a sparse step that may move on their momentum alone.

Every round reads their momentum. That of a host table is therefore staged: it crosses the bus once, ahead of the step.
So that the GPU's memory does not grow with the rows, those that find no room are read in place in each round, and only
the first piece of their list stays on the GPU.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nnkit.ops.engram.lookup import copy_rows
from nnkit.ops.sinkhorn.update import balance_rows, descend_rows

# Whole-table scans go piece by piece, so that their scratch does not grow with the table.
SCAN = 2**24
_PIECE = 2**22


def marked_rows(mask: Tensor) -> Iterator[Tensor]:
    """Their ids, ascending, in at least one part. Each waits for the device."""
    for start in range(0, max(len(mask), 1), SCAN):
        found = mask[start : start + SCAN].nonzero()[:, 0]
        yield found.add_(start) if start else found


def _in_pieces(parts: Iterator[Tensor], most: float) -> list[Tensor]:
    pieces, held = list[Tensor](), list[Tensor]()
    for part in parts:
        held.append(part)
        if sum(map(len, held)) > most:
            *full, rest = torch.cat(held).split(int(most))
            for piece in full:
                pieces.append(piece.cpu() if pieces else piece.clone())
            held = [rest]
    last = held[0] if len(held) == 1 else torch.cat(held)
    return [*pieces, last.cpu() if pieces else last] if len(last) else pieces


@dataclass
class _Piece:
    """Between passes, `scale` lies where `ids` does."""

    ids: Tensor
    staged: Tensor | None = None
    scale: Tensor = field(init=False)


class Coasting:
    """The rows that `mask` marks. Making this waits for the device."""

    def __init__(self, backend: str, buffer: Tensor, mask: Tensor, is_staged: bool) -> None:
        self.backend, self.buffer, self.device = backend, buffer, mask.device
        pieces = _in_pieces(marked_rows(mask), _PIECE if is_staged else math.inf)
        self.pieces = [_Piece(ids) for ids in pieces]
        # The first piece stays on the device, while the others come and go.
        self.most_at_once = sum(map(len, pieces[:2]))

    def make_room(self, most_bytes: int) -> int:
        """Allocate what `stage` fills. Returns its bytes."""
        if not self.pieces or not (count := most_bytes // self.buffer[0].nbytes):
            return 0
        first = self.pieces[0]
        if count < len(first.ids):
            self.pieces.insert(1, _Piece(first.ids[count:]))
            first.ids = first.ids[:count]
        first.staged = self.buffer.new_empty(len(first.ids), self.buffer.shape[1], device=self.device)
        return first.staged.nbytes

    def stage(self) -> None:
        if self.pieces and (first := self.pieces[0]).staged is not None:
            copy_rows(self.backend, first.ids, self.buffer, first.staged)

    def begin(self, scale_of: Callable[[Tensor], Tensor]) -> None:
        """A row's direction is its momentum times `scale_of(ids)`. With 0, it is not read."""
        for piece in self.pieces:
            piece.scale = scale_of(piece.ids.to(self.device)).to(piece.ids.device)

    def balance(self, col_scale: Tensor, eps: float, col_sumsq: Tensor) -> None:
        """One round, which adds to `col_sumsq`."""
        for piece in self.pieces:
            matrix, scale, sources, _ = self._operands(piece)
            more, scale = balance_rows(self.backend, matrix, scale, col_scale, eps, sources)
            col_sumsq += more
            piece.scale = scale.to(piece.ids.device)

    def descend(self, *descent: Any) -> None:
        for piece in self.pieces:
            matrix, scale, *ids = self._operands(piece)
            descend_rows(self.backend, matrix, scale, *descent, *ids)

    def _operands(self, piece: _Piece) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The momentum, its scales, and the rows' places in it and in the table."""
        ids, scale = piece.ids.to(self.device), piece.scale.to(self.device)
        return (self.buffer, scale, ids, ids) if piece.staged is None else (piece.staged, scale, None, ids)
