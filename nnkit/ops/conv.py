"""Engram's gate with the short convolution. Only `Engram` calls it."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import conv as eager
from nnkit.ops._kernel import first_order, floats, kernel, like, needs_grad, selector
from nnkit.ops._limits import stream_limit


@kernel("engram.conv_statistics")
def _conv_statistics(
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


@kernel("engram.conv_history")
def _conv_history(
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


@kernel("engram.conv")
def _conv_forward(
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


@kernel("engram.conv_backward")
def _conv_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    history: Tensor | None,
    stats: Tensor,
    norms: Tensor,
    links: Tensor,
    dilation: int,
    clamp_value: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return like(x), like(kv), like(weight_hidden), like(weight_embed), like(norm_weight), like(weight)


_select = selector("engram_conv", _conv_statistics, _conv_history, _conv_forward, _conv_backward)


class _Conv(torch.autograd.Function):
    """The statistics come in ready-made, and backward accounts for how they depend on the other arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        kv: Tensor,
        weight_hidden: Tensor,
        weight_embed: Tensor,
        norm_weight: Tensor,
        weight: Tensor,
        mask: Tensor | None,
        history: Tensor | None,
        stats: Tensor,
        norms: Tensor,
        links: Tensor,
        dilation: int,
        clamp_value: float,
    ) -> Tensor:
        ctx.save_for_backward(
            x, kv, weight_hidden, weight_embed, norm_weight, weight, mask, history, stats, norms, links
        )
        ctx.backend, ctx.dilation, ctx.clamp_value = backend, dilation, clamp_value
        return _conv_forward(backend, x, kv, norm_weight, weight, history, stats, norms, links, dilation)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments: Any = (grad, *ctx.saved_tensors, ctx.dilation, ctx.clamp_value)
        return None, *_conv_backward(ctx.backend, *arguments), *(None,) * 7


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
) -> tuple[Tensor, Tensor | None]:
    """`nnkit.functional.conv.engram_conv`, two passes in each direction. Neither w nor its norm is ever stored."""
    inputs = (x, kv, weight_hidden, weight_embed, norm_weight, weight)
    eager.check_engram_conv(*inputs, dilation, clamp_value, eps, mask, document_ids, history, last_document)
    backend = _select(*inputs, *(() if history is None else (history,)), limit=stream_limit(*x.shape[-2:]))
    if backend == "eager":
        return eager.engram_conv(
            *(*inputs, dilation, clamp_value, eps),
            mask=mask,
            document_ids=document_ids,
            history=history,
            last_document=last_document,
        )

    tracked, next_history, clamp_value = needs_grad(*inputs), None, float(clamp_value)
    with torch.no_grad():
        stats, norms, links = _conv_statistics(
            *(backend, x, kv, weight_hidden, weight_embed, mask, document_ids, last_document),
            *(dilation, clamp_value, float(eps), eager.NORM_EPS),
        )
        if history is not None:
            # The caller overwrites its history before backward. A compiler could drop a plain `clone`.
            next_history, copy = _conv_history(
                backend, history, kv, norm_weight, norms, document_ids, last_document, tracked
            )
            history = copy if tracked else history.detach()
    if tracked:
        return _Conv.apply(backend, *inputs, mask, history, stats, norms, links, dilation, clamp_value), next_history
    return _conv_forward(backend, x, kv, norm_weight, weight, history, stats, norms, links, dilation), next_history
