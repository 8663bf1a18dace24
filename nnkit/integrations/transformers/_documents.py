"""Which tokens of a call are padding, and where its packed documents start. Nothing waits for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit.integrations.transformers._v4_tokens import Tokens

# The arguments that can mark packed documents.
MARKERS = ("position_ids", "seq_idx", "cu_seq_lens_q")


def real_tokens(mask: Any, length: int) -> Tensor | None:
    """Bools that broadcast to [batch, length], from any form of a layer's mask. None if it tells nothing."""
    if isinstance(mask, dict):
        mask = mask.get("compression", next(iter(mask.values()), None))
    if isinstance(mask, Tokens):
        return mask.real
    if not isinstance(mask, Tensor) or mask.ndim not in (1, 2, 4) or mask.shape[-1] < length:
        return None
    if mask.ndim == 4:
        # Only padding may not attend to itself.
        own = mask[:, 0, :, -length:].expand(-1, length, -1).diagonal(dim1=1, dim2=2)
        return own if own.dtype == torch.bool else own == 0
    if mask.dtype == torch.bool or mask.shape[-1] == length:
        return mask[..., -length:] != 0
    # A longer one is the running count of real tokens.
    return mask[..., -length - 1 :].diff() > 0


def number_tokens(inputs: Tensor, call: dict[str, Any]) -> Tensor:
    """[batch, length]: each token's number in its document, from 1, or 0 for padding. `call` has the arguments."""
    shape, device = inputs.shape[:2], inputs.device
    real = real_tokens(call["attention_mask"], shape[1])
    real = torch.ones(shape, dtype=torch.bool, device=device) if real is None else real.to(device).expand(shape)
    count, column = real.cumsum(-1), torch.arange(shape[1], device=device)
    if all(call.get(name) is None for name in MARKERS):
        return count * real
    previous = F.pad((column * real).cummax(-1).values[:, :-1], (1, 0))

    def steps(values: Tensor) -> Tensor:
        values = values.to(device).expand(shape)
        return values - values.gather(-1, previous)

    starts = torch.zeros_like(real)
    if call.get("position_ids") is not None:
        # Positions either skip padding, as in `generate`, or count it, as by default.
        step = steps(call["position_ids"])
        starts = (step != 1) & (step != column - previous)
    if call.get("seq_idx") is not None:
        starts = starts | (steps(call["seq_idx"]) != 0)
    if call.get("cu_seq_lens_q") is not None:
        # The bounds count real tokens, through the whole batch or through one row that stands for all.
        bounds, index = call["cu_seq_lens_q"].to(device), real.flatten().cumsum(0).view(shape) - 1
        starts = starts | (steps(torch.searchsorted(bounds, index % bounds[-1], right=True)) != 0)
    return (count - ((count - 1) * (starts & real)).cummax(-1).values) * real


def are_packed(numbers: Tensor) -> Tensor:
    """Whether any row of `number_tokens` has a second document."""
    return ((numbers == 1).sum(-1) > 1).any()
