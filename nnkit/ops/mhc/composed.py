"""mHC blocks step by step, for the backends that do not fuse them. The projection is torch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit.functional import mhc as eager
from nnkit.functional._precision import compute_dtype
from nnkit.ops.mhc import _kernels as kernels
from nnkit.ops.mhc.coefficients import Sinkhorn
from nnkit.ops.mhc.history import Block, History, Rerun
from nnkit.ops.mhc.mixing import Mix, Post

STEP_KERNELS = (kernels.sinkhorn_forward, kernels.mix_forward, kernels.post_forward)
# The streams, the carried mix, and each sublayer's extras or None.
Outputs = tuple[Tensor, Tensor | None, list[tuple[Any, ...] | None]]


def run_steps(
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
            return eager.mixed_and_coefficients(wide, fn, scale, base, *numbers, carried)
        own_pre, post, logits = eager.unbalanced_coefficients(wide, fn, scale, base, eps, norm_eps)
        mixed = Mix.apply(backend, wide, own_pre if carried is None else carried)
        return mixed, own_pre, post, Sinkhorn.apply(backend, logits, iters, float(eps))

    def update(wide: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor]:
        return (
            eager.mhc_post(y, wide, post, comb) if backend == "eager" else Post.apply(backend, y, wide, post, comb),
        )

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
        y, extra = eager.run_sublayer(sublayer, mixed.to(x.dtype))
        if backend == "tilelang" and y.is_cpu:
            # Autocast may have made it 16-bit, which the cpu dialect lacks.
            y = y.float()
        x = call(update, wide, y, post, comb)[0].to(x.dtype)
        if history is not None:
            history.advance(x, y, post, comb)
        pre = None if pre is None else own_pre
        extras.append(extra)
    return x, pre, extras
