"""mhc_multilayer_recompute with one read of x, and the bits of the two ops that it replays."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import first_order
from nnkit.functional.mhc import multilayer_recompute as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like
from nnkit.ops._limits import limit_of_streams
from nnkit.ops.mhc._outputs import one_stream
from nnkit.ops.mhc.post import post_backward
from nnkit.ops.mhc.pre_apply_mix import pre_apply_mix_backward


@kernel()
def multilayer_recompute_forward(
    x: Tensor, pres: list[Tensor], ys: list[Tensor], posts: list[Tensor], combs: list[Tensor]
) -> list[Tensor]:
    """A layer input for each pre, then the streams after each update."""
    return [one_stream(x) for _ in pres] + [like(x) for _ in posts]


class _Recompute(torch.autograd.Function):
    """`tensors` holds each layer's pre, then y, post and comb of each update."""

    @staticmethod
    def forward(ctx: Any, backend: str, layers: int, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        pres, updates = list(tensors[:layers]), list(tensors[layers:])
        outputs = multilayer_recompute_forward(backend, x, pres, updates[0::3], updates[1::3], updates[2::3])
        ctx.backend, ctx.layers, ctx.count = backend, layers, len(tensors)
        ctx.save_for_backward(*tensors, x, *outputs[layers : 2 * layers - 1])
        return tuple(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, layers = ctx.saved_tensors, ctx.layers
        pres, updates, streams = saved[:layers], saved[layers : ctx.count], saved[ctx.count :]
        grad_pres: list[Tensor] = []
        grad_updates: list[Tensor] = []
        grad_next = grads[-1] if len(updates) == 3 * layers else None
        for layer in reversed(range(layers)):
            grad_x, grad_pre = pre_apply_mix_backward(ctx.backend, grads[layer], streams[layer], pres[layer])
            total = grad_x.float()
            if grad_next is not None:
                y, post, comb = updates[3 * layer : 3 * layer + 3]
                grad_y, unmixed, *small = post_backward(ctx.backend, grad_next, y, streams[layer], post, comb)
                total += unmixed
                grad_updates = [grad_y, *small, *grad_updates]
            grad_pres = [grad_pre, *grad_pres]
            grad_next = (total.add_(grads[layers + layer - 1]) if layer else total).to(grad_x.dtype)
        return None, None, grad_next, *grad_pres, *grad_updates


@op(eager.mhc_multilayer_recompute, eager.check_mhc_multilayer_recompute, limit=limit_of_streams)
def mhc_multilayer_recompute(
    backend: str, x: Tensor, pres: Sequence[Tensor], *updates: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    flat = [tensor for update in zip(*updates, strict=True) for tensor in update]
    outputs = _Recompute.apply(backend, len(pres), x, *pres, *flat)
    return list(outputs[: len(pres)]), list(outputs[len(pres) :])
