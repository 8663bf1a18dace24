"""Runs of mHC blocks."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional.mhc.block import check_mhc_block, mixed_and_coefficients, run_sublayer
from nnkit.functional.mhc.post import mhc_post


def check_mhc_stack(
    x: Tensor,
    fns: Sequence[Tensor],
    scales: Sequence[Tensor],
    bases: Sequence[Tensor],
    sublayers: Sequence[Callable[[Tensor], Any]],
    sinkhorn_iters: int,
    eps: float,
    norm_eps: float,
    pre: Tensor | None,
    recompute: int | None,
) -> None:
    check.sequence("fns", fns)
    for name, items in (("scales", scales), ("bases", bases), ("sublayers", sublayers)):
        check.sequence(name, items, (len(fns),))
    for fn, scale, base, sublayer in zip(fns, scales, bases, sublayers, strict=True):
        check_mhc_block(x, fn, scale, base, sublayer, sinkhorn_iters, eps, norm_eps)
    if pre is not None:
        check.tensor("pre", pre, x.shape[:-1], device=x.device)
    if recompute is not None:
        check.integer("recompute", recompute)


def mhc_stack(
    x: Tensor,
    fns: Sequence[Tensor],
    scales: Sequence[Tensor],
    bases: Sequence[Tensor],
    sublayers: Sequence[Callable[[Tensor], Any]],
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    *,
    pre: Tensor | None = None,
    recompute: int | None = None,
) -> tuple[Tensor, Tensor | None, list[tuple[Any, ...]]]:
    """`mhc_block` once per entry of the lists. Returns the streams, the carried mix and each sublayer's extras.

    Given `pre` [..., n], the dataflow is single-pass: a sublayer's input is mixed by the pre of the block
    before it, the first by `pre`, and the last block's pre comes back. Otherwise the carried mix is None.

    With `recompute`, `nnkit.ops.mhc_stack` keeps the streams of only one block in that many for backward.
    It changes no value, so this definition ignores it.
    """
    check_mhc_stack(x, fns, scales, bases, sublayers, sinkhorn_iters, eps, norm_eps, pre, recompute)
    extras = []
    for fn, scale, base, sublayer in zip(fns, scales, bases, sublayers, strict=True):
        wide = x.to(compute_dtype(x, fn, scale, base))
        mixed, own_pre, post, comb = mixed_and_coefficients(wide, fn, scale, base, sinkhorn_iters, eps, norm_eps, pre)
        y, extra = run_sublayer(sublayer, mixed.to(x.dtype))
        x, pre = mhc_post(y, wide, post, comb).to(x.dtype), None if pre is None else own_pre
        extras.append(extra or ())
    return x, pre, extras
