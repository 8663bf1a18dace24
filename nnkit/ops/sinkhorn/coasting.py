"""The rows of a sparse step that move on their momentum alone.

Every round reads their momentum. That of a host table is therefore staged: it crosses the bus once, into `room` on the
GPU. So that the GPU's memory does not grow with the rows, those that find no room are read in place in each round, and
only the first piece of their list stays on the GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnkit.ops.engram.lookup import copy_rows
from nnkit.ops.sinkhorn.update import balance_rows, descend_rows

# Whole-table scans go piece by piece, so that their scratch does not grow with the table.
SCAN = 2**24
_PIECE = 2**22
_MOST_STAGED_BYTES = 2**30
# After a multiple of this many rows of any width, the next one is aligned.
_ALIGNED_ROWS = 8


def rows_above(values: Tensor, least: float) -> Iterator[Tensor]:
    """Their ids, ascending, in at least one part. Each waits for the device."""
    for start in range(0, max(len(values), 1), SCAN):
        found = (values[start : start + SCAN] > least).nonzero()[:, 0]
        yield found.add_(start) if start else found


def in_pieces(parts: Iterator[Tensor], staged: bool) -> list[Tensor]:
    """The same ids, in one piece unless they are `staged`."""
    pieces, held = list[Tensor](), list[Tensor]()
    for part in parts:
        held.append(part)
        if staged and sum(map(len, held)) > _PIECE:
            *full, rest = torch.cat(held).split(_PIECE)
            for piece in full:
                pieces.append(piece.cpu() if pieces else piece.clone())
            held = [rest]
    last = held[0] if len(held) == 1 else torch.cat(held)
    return [*pieces, last.cpu() if pieces else last]


def room_needed(buffer: Tensor, pieces: list[Tensor]) -> int:
    """The bytes in which to stage these rows of the momentum, or as many of them as may be."""
    return min(sum(map(len, pieces)) * buffer[0].nbytes, _MOST_STAGED_BYTES)


@dataclass
class _Piece:
    ids: Tensor
    scale: Tensor
    staged: Tensor | None


class Coasting:
    """`room` holds bytes, and comes only with a host table."""

    def __init__(self, backend: str, buffer: Tensor, room: Tensor | None) -> None:
        self.backend, self.buffer, self.pieces = backend, buffer, list[_Piece]()
        self.room = None
        if room is not None:
            self.room = room[: len(room) - len(room) % buffer[0].nbytes].view(buffer.dtype).view(-1, buffer.shape[1])

    def add(self, ids: Tensor, scale: Tensor, home: torch.device) -> None:
        """Rows whose direction is their momentum times `scale`. Between passes, the two vectors lie on `home`."""
        if self.room is not None and (count := min(len(ids), len(self.room))):
            staged, self.room = self.room[:count], self.room[count + -count % _ALIGNED_ROWS :]
            copy_rows(self.backend, ids[:count], self.buffer, staged)
            self.pieces.append(_Piece(ids[:count].to(home), scale[:count].to(home), staged))
            ids, scale = ids[count:], scale[count:]
        if len(ids):
            self.pieces.append(_Piece(ids.to(home), scale.to(home), None))

    def balance(self, col_scale: Tensor, eps: float, col_sumsq: Tensor) -> None:
        """One round, which adds to `col_sumsq`."""
        for piece in self.pieces:
            matrix, sources = self._momentum(piece, col_scale.device)
            more, scale = balance_rows(self.backend, matrix, piece.scale.to(col_scale.device), col_scale, eps, sources)
            col_sumsq += more
            piece.scale = scale.to(piece.scale.device)

    def descend(self, col_scale: Tensor, *descent: Any) -> None:
        for piece in self.pieces:
            (matrix, sources), scale = self._momentum(piece, col_scale.device), piece.scale.to(col_scale.device)
            targets = piece.ids.to(col_scale.device) if sources is None else sources
            descend_rows(self.backend, matrix, scale, col_scale, *descent, sources, targets)

    def _momentum(self, piece: _Piece, device: torch.device) -> tuple[Tensor, Tensor | None]:
        return (self.buffer, piece.ids.to(device)) if piece.staged is None else (piece.staged, None)
