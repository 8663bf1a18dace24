"""mhc_stack. On Triton each update is fused into the next block, in both directions."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional.mhc import stack as eager
from nnkit.ops._entry import op
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc.composed import run_composed
from nnkit.ops.mhc.fused import run_fused


def limit(x: Tensor, fn: Any, scale: Any, base: Any, sublayer: Any, iters: int, *_: object) -> str | None:
    return stream_limit(x.shape[-2], x.shape[-1], iters)


@op(eager.mhc_stack, eager.check_mhc_stack, limit=limit, runs_eager=True)
def mhc_stack(backend: str, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None, list[tuple[Any, ...]]]:
    fns, scales, bases, sublayers, iters, eps, norm_eps, pre, recompute = rest
    lists, numbers = (fns, scales, bases, sublayers), (iters, eps, norm_eps)
    # Without gradients, a history would only hold on to memory.
    recompute = recompute if torch.is_grad_enabled() else None
    # The compiler chooses for itself what to keep of the definition.
    if backend == "eager" and (recompute is None or torch.compiler.is_compiling()):
        return eager.mhc_stack(x, *lists, *numbers, pre=pre)
    arguments: Any = (x.contiguous(), list(zip(*lists, strict=True)), numbers, pre, recompute)
    x, pre, extras = run_composed(*arguments) if backend == "eager" else run_fused(backend, *arguments)
    return x, pre, [extra or () for extra in extras]
