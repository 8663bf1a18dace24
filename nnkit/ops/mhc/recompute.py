"""mhc_multilayer_recompute."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit.functional import stack as eager
from nnkit.ops._kernel import first_order, selector
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc import _kernels as kernels

_select = selector(
    "mhc_multilayer_recompute", kernels.multilayer_recompute, kernels.mix_backward, kernels.post_backward
)


class _Recompute(torch.autograd.Function):
    """`tensors` holds each layer's pre, then y, post and comb of each update."""

    @staticmethod
    def forward(ctx: Any, backend: str, layers: int, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        pres, updates = list(tensors[:layers]), list(tensors[layers:])
        outputs = kernels.multilayer_recompute(backend, x, pres, updates[0::3], updates[1::3], updates[2::3])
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
            grad_x, grad_pre = kernels.mix_backward(ctx.backend, grads[layer], streams[layer], pres[layer])
            total = grad_x.float()
            if grad_next is not None:
                y, post, comb = updates[3 * layer : 3 * layer + 3]
                grad_y, unmixed, *small = kernels.post_backward(ctx.backend, grad_next, y, streams[layer], post, comb)
                total += unmixed
                grad_updates = [grad_y, *small, *grad_updates]
            grad_pres = [grad_pre, *grad_pres]
            grad_next = (total.add_(grads[layers + layer - 1]) if layer else total).to(grad_x.dtype)
        return None, None, grad_next, *grad_pres, *grad_updates


def mhc_multilayer_recompute(
    x: Tensor,
    pre_mixes: Sequence[Tensor],
    layer_outputs: Sequence[Tensor],
    post_mixes: Sequence[Tensor],
    comb_mixes: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """`nnkit.functional.mhc_multilayer_recompute` with one read of x, and the bits of the two ops it replays."""
    eager.check_mhc_multilayer_recompute(x, pre_mixes, layer_outputs, post_mixes, comb_mixes)
    updates = [tensor for update in zip(layer_outputs, post_mixes, comb_mixes, strict=True) for tensor in update]
    backend = _select(x, *pre_mixes, *updates, limit=stream_limit(*x.shape[-2:]))
    if backend == "eager":
        return eager.mhc_multilayer_recompute(x, pre_mixes, layer_outputs, post_mixes, comb_mixes)
    outputs = _Recompute.apply(backend, len(pre_mixes), x, *pre_mixes, *updates)
    return list(outputs[: len(pre_mixes)]), list(outputs[len(pre_mixes) :])
