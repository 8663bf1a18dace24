"""mHC blocks step by step, for the backends that do not fuse them. The projection is torch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit.functional.mhc.block import mixed_and_coefficients, run_sublayer
from nnkit.functional.mhc.coefficients import unbalanced_coefficients
from nnkit.functional.mhc.post import mhc_post
from nnkit.ops.mhc.history import Block, History, Outputs, Rerun
from nnkit.ops.mhc.post import apply_post
from nnkit.ops.mhc.pre_apply_mix import pre_apply_mix
from nnkit.ops.mhc.sinkhorn import sinkhorn


def run_composed(
    backend: str,
    x: Tensor,
    blocks: Sequence[Block],
    numbers: tuple[int, float, float],
    pre: Tensor | None,
    recompute: int | None,
) -> Outputs:
    """The definition of mhc_stack on `backend`, in the memory that `recompute` allows."""
    iters, eps, norm_eps = numbers

    def enter(
        wide: Tensor, fn: Tensor, scale: Tensor, base: Tensor, carried: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        if backend == "eager":
            return mixed_and_coefficients(wide, fn, scale, base, *numbers, carried)
        own_pre, post, logits = unbalanced_coefficients(wide, fn, scale, base, eps, norm_eps)
        mixed = pre_apply_mix(backend, wide, own_pre if carried is None else carried)
        return mixed, own_pre, post, sinkhorn(backend, logits, iters, eps)

    def update(wide: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor]:
        return (mhc_post(y, wide, post, comb) if backend == "eager" else apply_post(backend, y, wide, post, comb),)

    # The compiler chooses for itself what to keep.
    history = None if recompute is None or torch.compiler.is_compiling() else History(backend, x, recompute)

    def call(step: Any, wide: Tensor, *others: Tensor) -> Any:
        if history is None:
            return step(wide, *others)
        return Rerun.apply(step, history.replay, len(others), wide, *others, *history.tensors)

    extras = []
    for fn, scale, base, sublayer in blocks:
        # One upcast for all three uses, so that backward sums their gradients before it rounds.
        wide = x.to(compute_dtype(x, fn, scale, base))
        mixed, own_pre, post, comb = call(enter, wide, fn, scale, base, *(() if pre is None else (pre,)))
        y, extra = run_sublayer(sublayer, mixed.to(x.dtype))
        if backend == "tilelang" and y.is_cpu:
            # Autocast may have made it 16-bit, which the cpu dialect lacks.
            y = y.float()
        x = call(update, wide, y, post, comb)[0].to(x.dtype)
        if history is not None:
            history.advance(x, y, post, comb)
        pre = None if pre is None else own_pre
        extras.append(extra)
    return x, pre, extras
