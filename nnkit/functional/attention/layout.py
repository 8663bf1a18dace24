"""Where tokens stand in their documents, and what each may see. All tensors are integers, and nothing waits for them.

Padding has been moved to the end of each sequence, so that a token's neighbours are the rows beside it.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Blocks(NamedTuple):
    """The blocks of tokens that a piece of a sequence completes. Each becomes an entry."""

    # [..., E, 2]: each block's document up to its end, as the piece's rows. Empty for blocks that there are not.
    spans: Tensor
    # [..., E]: the position of each block's first token.
    positions: Tensor
    # [..., S, 2]: the entries that each token sees.
    visible: Tensor


def positions_in_documents(
    length: int, document_ids: Tensor | None, first_position: Tensor, last_document: Tensor | None
) -> Tensor:
    """[..., S]. Unless its id says otherwise, the first token is at `first_position` [...] of `last_document` [...]."""
    row, start = torch.arange(length, device=first_position.device), -first_position.unsqueeze(-1)
    if document_ids is not None:
        before = document_ids[..., :1] if last_document is None else last_document.unsqueeze(-1)
        start = row.where(document_ids != torch.cat([before, document_ids], -1)[..., :length], start).cummax(-1).values
    return row - start


def windows(positions: Tensor, live: Tensor, window: int, first_row: int) -> Tensor:
    """[..., S, 2]: the rows of each token's window, if the first token's key is in `first_row`."""
    end = torch.arange(first_row + 1, first_row + 1 + positions.shape[-1], device=positions.device).expand_as(positions)
    return torch.stack([end - (positions + 1).clamp_max(window) * live, end], -1)


def find_blocks(positions: Tensor, live: Tensor, ratio: int, most: int, earlier: Tensor) -> Blocks:
    """The `most` next blocks, after the `earlier` [...] entries that there are already."""
    so_far = (positions + 1) * live
    closed = (live & (so_far % ratio == 0)).cumsum(-1)
    wanted = torch.arange(1, most + 1, device=positions.device).expand(*positions.shape[:-1], most)
    last = torch.searchsorted(closed.contiguous(), wanted.contiguous())
    size = torch.nn.functional.pad(so_far, (0, 1)).gather(-1, last)
    seen = closed + earlier.unsqueeze(-1)
    spans, visible = torch.stack([last + 1 - size, last + 1], -1), torch.stack([seen - so_far // ratio, seen], -1)
    return Blocks(spans, size - ratio, visible)


def rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """tensor [..., N, D] at rows [..., M], none of which repeats."""
    return tensor.gather(-2, rows.unsqueeze(-1).expand(*rows.shape, tensor.shape[-1]))
