"""Which tokens an indexer may choose. Nothing waits for the device.

A pool is a few consecutive real tokens of one document, which are chosen together. It may be one token.
"""

from typing import NamedTuple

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


def find_pools(in_document: Tensor, size: int) -> Pools:
    """From each token's number in its document [B, S], which is 0 for padding."""
    (batch, length), device, real = in_document.shape, in_document.device, in_document > 0
    count = real.cumsum(-1)
    unfinished = in_document % size
    end = (real & (unfinished == 0)).cumsum(-1)

    def rows_after(counts: Tensor, number: int) -> Tensor:
        """The rows [B, N, number] of the real tokens that follow the first `counts` [B, N]."""
        wanted = counts.unsqueeze(-1) + torch.arange(1, number + 1, device=device)
        return torch.searchsorted(count, wanted.flatten(1), out_int32=True).view_as(wanted)

    numbers = torch.arange(1, length // size + 2, device=device).repeat(batch, 1)
    last = torch.searchsorted(end, numbers)
    rows = rows_after(F.pad(count, (0, 1)).gather(-1, last) - size, size).where(last.unsqueeze(-1) < length, -1)
    in_tail = torch.arange(size - 1, device=device) < unfinished.unsqueeze(-1)
    return Pools(rows, end - in_document // size, end, rows_after(count - unfinished, size - 1).where(in_tail, -1))
