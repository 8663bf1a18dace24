"""Engram's gate with the short convolution, two passes in each direction. Only `Engram` calls it."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.engram import conv as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import limit_of_streams


@kernel("conv_statistics")
def conv_statistics(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    mask: Tensor | None,
    document_ids: Tensor | None,
    last_document: Tensor | None,
    dilation: int,
    clamp_value: float,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gate's statistics [..., n, 4], the norm's [..., n, 2], and which positions each token sees [...]."""
    rows = x.shape[:-1]
    return floats(x, *rows, 4), floats(x, *rows, 2), x.new_empty(rows[:-1], dtype=torch.int32)


@kernel("conv_history")
def conv_history(
    history: Tensor,
    kv: Tensor,
    norm_weight: Tensor,
    norms: Tensor,
    document_ids: Tensor | None,
    last_document: Tensor | None,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """The next history and, if `save`, a copy of this one."""
    return like(history), like(history) if save else floats(history, 0)


@kernel()
def conv_forward(
    x: Tensor,
    kv: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    history: Tensor | None,
    stats: Tensor,
    norms: Tensor,
    links: Tensor,
    dilation: int,
) -> Tensor:
    return like(x)


@kernel("conv_backward")
def conv_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    stats: Tensor,
    norms: Tensor,
    links: Tensor,
    dilation: int,
    clamp_value: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`past` is the history that forward read."""
    return like(x), like(kv), like(weight_hidden), like(weight_embed), like(norm_weight), like(weight)


def _conv(
    backend: str,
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
    save: bool,
) -> tuple[Tensor | None, ...]:
    stats, norms, links = conv_statistics(
        *(backend, x, kv, weight_hidden, weight_embed, mask, document_ids, last_document),
        *(dilation, clamp_value, eps, eager.NORM_EPS),
    )
    out = conv_forward(backend, x, kv, norm_weight, weight, history, stats, norms, links, dilation)
    if history is None:
        return out, None, None, stats, norms, links
    # The caller overwrites its history before backward. A compiler could drop a plain `clone`.
    next_history, past = conv_history(backend, history, kv, norm_weight, norms, document_ids, last_document, save)
    return out, next_history, past, stats, norms, links


_tracked = differentiable(
    _conv,
    conv_backward,
    wrt=["x", "kv", "weight_hidden", "weight_embed", "norm_weight", "weight"],
    returns=["out", "next_history"],
    keeps=["past", "stats", "norms", "links"],
)


@op(eager.engram_conv, eager.check_engram_conv, limit=limit_of_streams)
def engram_conv(backend: str, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    out, next_history = _tracked(backend, *arguments)
    return out, None if next_history is None else next_history.detach()
