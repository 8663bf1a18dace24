"""Looking back along a sequence: within a document, and into the pieces that came before."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def look_back(
    values: Tensor,
    distances: Sequence[int],
    blank: int,
    document_ids: Tensor | None,
    history: Tensor | None,
    last_document: Tensor | None,
) -> tuple[list[Tensor], Tensor]:
    """For each distance, values [..., S, features] as they were that many positions earlier; and the next history.

    `history` [..., max(distances), features] holds the positions before the first, oldest first, and they belong to
    `last_document` [...]. `blank` stands for whatever lies before the sequence or the document.
    """
    reach, length = max(distances), values.shape[-2]
    if history is None:
        history = values.new_full((*values.shape[:-2], reach, values.shape[-1]), blank)
    line = torch.cat([history.to(values.dtype), values], -2)
    shifted = [line.narrow(-2, reach - distance, length) for distance in distances]
    history = line.narrow(-2, length, reach).detach()
    if document_ids is None:
        return shifted, history

    before = document_ids.new_zeros(values.shape[:-2]) if last_document is None else last_document
    ids = torch.cat([before.unsqueeze(-1), document_ids], -1)
    # Counting the boundaries keeps apart two documents that have the same id.
    document = F.pad((ids[..., 1:] != ids[..., :-1]).cumsum(-1), (reach, 0)).unsqueeze(-1)
    shifted = [
        earlier.where(document.narrow(-2, reach - distance, length) == document[..., reach:, :], blank)
        for earlier, distance in zip(shifted, distances, strict=True)
    ]
    return shifted, history.where(document.narrow(-2, length, reach) == document[..., -1:, :], blank)
