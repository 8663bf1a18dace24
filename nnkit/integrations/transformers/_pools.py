"""Which tokens an indexer may choose, from transformers' mask and positions. Nothing waits for the device.

A pool is a few consecutive real tokens of one document, which are chosen together. It may be one token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Pools(NamedTuple):
    # [B, P, size]: each pool's rows, or -1 for a pool that there is not. The last is such a one, for the index -1.
    rows: Tensor
    # [B, S]: the pools that each token sees. Padding sees none.
    begin: Tensor
    end: Tensor
    # [B, S, size - 1]: the rows of each token's unfinished pool, and then -1.
    tail: Tensor


def is_readable(mask: Any) -> bool:
    """Whether a layer's mask is linear in the length: None, bool [B, S], or running counts of the real tokens."""
    return mask is None or (isinstance(mask, Tensor) and mask.ndim <= 2 and not mask.is_floating_point())


def find_pools(x: Tensor, mask: Tensor | None, position_ids: Tensor | None, size: int) -> Pools:
    """For the tokens x [B, S, ...], with none before them."""
    batch, length = x.shape[:2]
    real, starts = _documents(x, mask, position_ids)
    count = real.cumsum(-1)
    in_document = (count - ((count - 1) * starts).cummax(-1).values) * real
    unfinished = in_document % size
    end = (real & (unfinished == 0)).cumsum(-1)

    def rows_after(counts: Tensor, number: int) -> Tensor:
        """The rows [B, N, number] of the real tokens that follow the first `counts` [B, N]."""
        wanted = counts.unsqueeze(-1) + torch.arange(1, number + 1, device=x.device)
        return torch.searchsorted(count, wanted.flatten(1), out_int32=True).view_as(wanted)

    numbers = torch.arange(1, length // size + 2, device=x.device).repeat(batch, 1)
    last = torch.searchsorted(end, numbers)
    rows = rows_after(F.pad(count, (0, 1)).gather(-1, last) - size, size).where(last.unsqueeze(-1) < length, -1)
    in_tail = torch.arange(size - 1, device=x.device) < unfinished.unsqueeze(-1)
    return Pools(rows, end - in_document // size, end, rows_after(count - unfinished, size - 1).where(in_tail, -1))


def _documents(x: Tensor, mask: Tensor | None, position_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """bool [B, S]: the real tokens, and those of them that start another document."""
    shape, length = x.shape[:2], x.shape[1]
    if mask is None:
        steps = torch.ones(shape, dtype=torch.int64, device=x.device)
    else:
        steps = mask[:, :length].long() if mask.dtype == torch.bool else mask[..., -length - 1 :].diff()
    # The counts jump where cu_seq_lens_q starts a document.
    real, starts = steps.expand(shape) > 0, steps.expand(shape) > 1
    if position_ids is None:
        return real, starts
    row, positions = torch.arange(length, device=x.device), position_ids.expand(shape)
    previous = F.pad((row * real).cummax(-1).values[:, :-1], (1, 0))
    step = positions - positions.gather(-1, previous)
    # Positions either skip padding, as in `generate`, or count it, as by default.
    return real, starts | (real & (step != 1) & (step != row - previous))
