"""The compressor's pooling: a block of tokens becomes one entry, by a softmax for each channel."""

import torch
from einops import rearrange
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional.attention.keys import rows_at


def check_pool(values: Tensor, gates: Tensor, bias: Tensor, spans: Tensor, blocks: int) -> None:
    check.tensor("values", values, (..., "tokens?", "width"))
    check.tensor("gates", gates, values.shape, device=values.device)
    check.tensor("bias", bias, ("ratio", values.shape[-1]), device=values.device)
    entries = (*values.shape[:-2], "entries?", 2)
    check.tensor("spans", spans, entries, dtypes=check.INDICES, device=values.device)
    check.integer("blocks", blocks)
    if values.shape[-1] % blocks:
        raise ValueError(f"values: expected a width that {blocks} blocks divide, got shape {list(values.shape)}")


def pool(values: Tensor, gates: Tensor, bias: Tensor, spans: Tensor, blocks: int) -> Tensor:
    """Entries [..., E, D] from values and gates [..., L, blocks·D], with bias [ratio, blocks·D] added to the gates.

    spans [..., E, 2] holds a begin and an end. An entry pools the `blocks` blocks of `ratio` rows before its end, but
    no row before its begin. Block b gives the b-th part of its channels. An entry without rows is zero.
    The ends of entries with rows must lie at least `ratio` apart.
    """
    check_pool(values, gates, bias, spans, blocks)
    dtype, ratio = compute_dtype(values), bias.shape[0]
    slot = torch.arange(blocks * ratio, device=values.device)
    rows = spans[..., 1:] - blocks * ratio + slot
    parts = (rows * blocks + slot // ratio).where((rows >= spans[..., :1]) & (rows >= 0), -1)
    (own_values, present), (own_gates, _) = (
        rows_at(rearrange(each.to(dtype), "... l (b d) -> ... (l b) d", b=blocks), parts) for each in (values, gates)
    )
    # einops notes each new type of tensor, which a compiled checkpoint forbids, and this one is a Parameter.
    logits = own_gates + torch.cat(bias.to(dtype).chunk(blocks, -1))
    shares = logits.where(present.unsqueeze(-1), torch.finfo(dtype).min).softmax(-2)
    return (shares * own_values).sum(-2).to(values.dtype)
