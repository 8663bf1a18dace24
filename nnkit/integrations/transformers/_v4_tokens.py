"""What a patched V4's layers get in place of a length-by-length mask."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit.functional.attention.layout import positions_in_documents, rows_of


class Tokens(NamedTuple):
    """Each is [batch, length]. It holds no floats, which FSDP would cast."""

    # Which tokens are no padding, and the order that puts those first. Both are None without a mask.
    real: Tensor | None
    order: Tensor | None
    # In that order: the same flags, and each token's position in its document.
    live: Tensor
    positions: Tensor

    def padding_last(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        return rows_of(x, self.order).where(self.live.unsqueeze(-1), 0)

    def in_place(self, x: Tensor) -> Tensor:
        """Undoes `padding_last`. Padding gets zeros."""
        if self.order is None:
            return x
        return rows_of(x.where(self.live.unsqueeze(-1), 0), self.order.argsort())

    def are_packed(self) -> Tensor:
        """Whether any row has a second document."""
        return (self.live & (self.positions == 0))[:, 1:].any()


def find_tokens(inputs: Tensor, real: Tensor | None, position_ids: Tensor | None) -> Tokens:
    """For `inputs` [batch, length, ...]. As in transformers, a document ends where the positions stop counting up."""
    shape, device = inputs.shape[:2], inputs.device
    order, live, document_ids = None, torch.ones(shape, dtype=torch.bool, device=device), None
    if real is not None:
        real = real.to(device, torch.bool).expand(shape)
        order = (~real).argsort(stable=True)
        live = real.gather(-1, order)
    if position_ids is not None:
        position_ids = position_ids.to(device).expand(shape)
        steps = (position_ids if order is None else position_ids.gather(-1, order)).diff()
        # The ids may count the padding between two tokens, or skip it.
        starts = steps != 1 if order is None else (steps != 1) & (steps != order.diff())
        document_ids = F.pad(starts.cumsum(-1), (1, 0))
    first = torch.zeros(shape[0], dtype=torch.int64, device=device)
    return Tokens(real, order, live, positions_in_documents(shape[1], document_ids, first, None))
