"""Keeps the streams of one block in several for backward, and rebuilds the others from the updates since.

A history is a flat list: the kept streams, then y, post and comb of each update after them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit.functional import mhc as eager
from nnkit.functional._precision import compute_dtype
from nnkit.ops._kernel import first_order
from nnkit.ops.mhc import _kernels as kernels

# fn, scale, base and the sublayer.
Block = tuple[Tensor, Tensor, Tensor, Callable[[Tensor], Any]]


class Replay:
    """Rebuilds streams in backward. The Functions of one group of blocks share it, so the group replays once."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.rebuilt: list[Tensor] = []

    def streams(self, history: Sequence[Tensor]) -> Tensor:
        """The streams at the end of `history`."""
        updates = len(history) // 3
        if torch.compiler.is_compiling():
            # A compiled backward can share no state, so each Function replays for itself.
            return self._replay(history)[-1] if updates else history[0]
        if len(self.rebuilt) < updates:
            self.rebuilt[:] = self._replay(history)
            # Backward may stop short of the group's first block, as it does when that one is frozen.
            torch.autograd.Variable._execution_engine.queue_callback(self.rebuilt.clear)
        # Backward only moves to earlier blocks, so later streams can go.
        del self.rebuilt[updates:]
        return self.rebuilt[-1] if updates else history[0]

    def _replay(self, history: Sequence[Tensor]) -> list[Tensor]:
        x, ys, posts, combs = history[0], list(history[1::3]), list(history[2::3]), list(history[3::3])
        if self.backend != "eager":
            return kernels.multilayer_recompute(self.backend, x, [], ys, posts, combs)
        streams = [x]
        for y, post, comb in zip(ys, posts, combs, strict=True):
            streams.append(eager.mhc_post(y, streams[-1], post, comb))
        return streams[1:]


class History:
    """What a Function must save, during forward, to find the current streams again."""

    def __init__(self, backend: str, x: Tensor, recompute: int | None) -> None:
        self.backend, self.group_size = backend, recompute or 1
        self.tensors, self.replay = [x.detach()], Replay(backend)

    @property
    def keeps_next(self) -> bool:
        return len(self.tensors) // 3 + 1 == self.group_size

    def advance(self, x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> None:
        """Note that an update with y, post and comb gave the streams x."""
        if self.keeps_next:
            self.tensors, self.replay = [x.detach()], Replay(self.backend)
        else:
            self.tensors = [*self.tensors, y.detach(), post.detach(), comb.detach()]


class _Rerun(torch.autograd.Function):
    """`function(streams, *others)` that saves the history of the streams, and runs again in backward."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Any], replay: Replay, count: int, wide: Tensor, *saved: Tensor
    ) -> Any:
        ctx.function, ctx.replay, ctx.count, ctx.dtype = function, replay, count, wide.dtype
        ctx.save_for_backward(*saved)
        return function(wide, *saved[:count])

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        others, history = saved[: ctx.count], saved[ctx.count :]
        inputs = [tensor.detach().requires_grad_() for tensor in (ctx.replay.streams(history).to(ctx.dtype), *others)]
        with torch.enable_grad():
            outputs = ctx.function(*inputs)
        return None, None, None, *torch.autograd.grad(outputs, inputs, grads), *(None,) * len(history)


def eager_stack_with_history(
    x: Tensor,
    blocks: Sequence[Block],
    numbers: tuple[int, float, float],
    pre: Tensor | None,
    recompute: int | None,
) -> tuple[Tensor, Tensor | None, list[tuple[Any, ...]]]:
    """The definition of mhc_stack, in the memory that `recompute` allows."""

    def enter(
        wide: Tensor, fn: Tensor, scale: Tensor, base: Tensor, carried: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        return eager.mixed_and_coefficients(wide, fn, scale, base, *numbers, carried)

    def update(wide: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor]:
        return (eager.mhc_post(y, wide, post, comb),)

    history, extras = History("eager", x, recompute), []
    for fn, scale, base, sublayer in blocks:
        wide = x.to(compute_dtype(x, fn, scale, base))
        entry = (fn, scale, base) if pre is None else (fn, scale, base, pre)
        mixed, own_pre, post, comb = _Rerun.apply(enter, history.replay, len(entry), wide, *entry, *history.tensors)
        y, extra = eager.run_sublayer(sublayer, mixed.to(x.dtype))
        x = _Rerun.apply(update, history.replay, 3, wide, y, post, comb, *history.tensors)[0].to(x.dtype)
        history.advance(x, y, post, comb)
        pre = None if pre is None else own_pre
        extras.append(extra or ())
    return x, pre, extras
