"""Engram's gate together with the paper's short causal convolution."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit import _checks as check
from nnkit._precision import compute_dtype, rstd
from nnkit.functional.engram.gate import check_engram_gate, gated_values
from nnkit.functional.engram.look_back import look_back

TAPS = 4
NORM_EPS = 1e-5


def check_engram_conv(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    dilation: int,
    clamp_value: float,
    eps: float,
    mask: Tensor | None,
    document_ids: Tensor | None,
    history: Tensor | None,
    last_document: Tensor | None,
    norm_eps: float,
) -> None:
    check_engram_gate(x, kv, weight_hidden, weight_embed, clamp_value, eps, mask)
    if x.ndim < 3:
        raise ValueError(f"x: expected a sequence dimension for the convolution, got shape {list(x.shape)}")
    batch, (streams, width) = x.shape[:-3], x.shape[-2:]
    check.tensor("norm_weight", norm_weight, (streams, width), device=x.device)
    check.tensor("weight", weight, (streams, width, TAPS), device=x.device)
    check.integer("dilation", dilation)
    check.number("norm_eps", norm_eps, open_low=True)
    if document_ids is not None:
        check.tensor("document_ids", document_ids, x.shape[:-2], dtypes=check.INDICES, device=x.device)
    if history is not None:
        shape = (*batch, (TAPS - 1) * dilation, streams * width)
        check.tensor("history", history, shape, dtypes=check.WIDE_FLOATS, device=x.device)
    if last_document is not None:
        check.tensor("last_document", last_document, batch, dtypes=(torch.int64,), device=x.device)
    if (history is None) != (last_document is None):
        raise ValueError("last_document: expected it together with history, got only one of the two")


def engram_conv(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    dilation: int,
    clamp_value: float = 1e-6,
    eps: float = 1e-20,
    *,
    mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    history: Tensor | None = None,
    last_document: Tensor | None = None,
    norm_eps: float = NORM_EPS,
) -> tuple[Tensor, Tensor | None]:
    """x + w + SiLU(conv(RMSNorm(w))) for x [..., S, n, d], in x's dtype; and the next history, if one came.

    wᵢ is the gated value of `engram_gate`. The norm is per stream, with `norm_weight` [n, d]. The convolution is
    causal and depthwise, with `weight` [n, d, 4], oldest tap first. It stops wherever `document_ids` [..., S] changes.
    A token whose `mask` [..., S] is False passes through, and is 0 to the tokens after it.

    `history` [..., 3·dilation, n·d] holds RMSNorm(w) of the positions before the first, which belong to
    `last_document` [...]. No gradient flows through either history.
    """
    check_engram_conv(
        *(x, kv, weight_hidden, weight_embed, norm_weight, weight, dilation, clamp_value, eps),
        *(mask, document_ids, history, last_document, norm_eps),
    )
    wide = x.to(compute_dtype(x, kv))
    w = gated_values(wide, kv, weight_hidden, weight_embed, clamp_value, eps, mask)
    normed = (w * rstd(w, norm_eps).unsqueeze(-1) * norm_weight).flatten(-2)
    distances = [tap * dilation for tap in reversed(range(TAPS))]
    before = None if history is None else history.detach()
    earlier, after = look_back(normed, distances, 0, document_ids, before, last_document)
    taps = weight.flatten(0, 1).unbind(-1)
    # Not conv1d, which cannot stop at a document's end.
    total = earlier[0] * taps[0]
    for values, tap in zip(earlier[1:], taps[1:], strict=True):
        total = total + values * tap
    update = w + F.silu(total).reshape(w.shape)
    if mask is not None:
        update = update.where(mask[..., None, None], 0.0)
    return (wide + update).to(x.dtype), None if history is None else after.to(history.dtype)
