"""The definition of mhc_stack with recomputation, for the eager backend."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit.functional.mhc.block import mixed_and_coefficients, run_sublayer
from nnkit.functional.mhc.post import mhc_post
from nnkit.ops.mhc.history import Block, History, Outputs, Rerun


def run_composed(
    x: Tensor, blocks: Sequence[Block], numbers: tuple[int, float, float], pre: Tensor | None, recompute: int
) -> Outputs:
    history, extras = History("eager", x, recompute), []

    def enter(wide: Tensor, fn: Tensor, scale: Tensor, base: Tensor, carried: Tensor | None = None) -> Any:
        return mixed_and_coefficients(wide, fn, scale, base, *numbers, carried)

    def update(wide: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor]:
        return (mhc_post(y, wide, post, comb),)

    def call(step: Any, wide: Tensor, *others: Tensor) -> Any:
        return Rerun.apply(step, history.replay, len(others), wide, *others, *history.tensors)

    for fn, scale, base, sublayer in blocks:
        # One upcast for all three uses, so that backward sums their gradients before it rounds.
        wide = x.to(compute_dtype(x, fn, scale, base))
        mixed, own_pre, post, comb = call(enter, wide, fn, scale, base, *(() if pre is None else (pre,)))
        y, extra = run_sublayer(sublayer, mixed.to(x.dtype))
        x = call(update, wide, y, post, comb)[0].to(x.dtype)
        history.advance(x, y, post, comb)
        pre = None if pre is None else own_pre
        extras.append(extra)
    return x, pre, extras
