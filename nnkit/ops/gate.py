"""Engram's gate."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import gate as eager
from nnkit.ops._kernel import first_order, floats, kernel, like, needs_grad, selector
from nnkit.ops._limits import stream_limit


@kernel("engram.gate")
def _gate_forward(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    mask: Tensor | None,
    clamp_value: float,
    eps: float,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """The output and, if `save`, the statistics [..., n, 4]: dot, gate, rstd of x, rstd of the key; 0 if masked."""
    return like(x), floats(x, *x.shape[:-1], 4 if save else 0)


@kernel("engram.gate_backward")
def _gate_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    mask: Tensor | None,
    stats: Tensor,
    clamp_value: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return like(x), like(kv), like(weight_hidden), like(weight_embed)


_select = selector("engram_gate", _gate_forward, _gate_backward)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        kv: Tensor,
        weight_hidden: Tensor,
        weight_embed: Tensor,
        mask: Tensor | None,
        clamp_value: float,
        eps: float,
    ) -> Tensor:
        out, stats = _gate_forward(backend, x, kv, weight_hidden, weight_embed, mask, clamp_value, eps, True)
        ctx.save_for_backward(x, kv, weight_hidden, weight_embed, mask, stats)
        ctx.backend, ctx.clamp_value = backend, clamp_value
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, kv, weight_hidden, weight_embed, mask, stats = ctx.saved_tensors
        grads = _gate_backward(ctx.backend, grad, x, kv, weight_hidden, weight_embed, mask, stats, ctx.clamp_value)
        return None, *grads, None, None, None


def engram_gate(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    clamp_value: float = 1e-6,
    eps: float = 1e-20,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """`nnkit.functional.engram_gate`, one pass in each direction."""
    eager.check_engram_gate(x, kv, weight_hidden, weight_embed, clamp_value, eps, mask)
    backend = _select(x, kv, weight_hidden, weight_embed, limit=stream_limit(*x.shape[-2:]))
    if backend == "eager":
        return eager.engram_gate(x, kv, weight_hidden, weight_embed, clamp_value, eps, mask=mask)
    arguments = (x, kv, weight_hidden, weight_embed, mask, float(clamp_value), float(eps))
    if needs_grad(x, kv, weight_hidden, weight_embed):
        return _Gate.apply(backend, *arguments)
    return _gate_forward(backend, *arguments, False)[0]
