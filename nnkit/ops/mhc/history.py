"""Keeps the streams of one block in several for backward, and rebuilds the others from the updates since.

A history is a flat list: the kept streams, then y, post and comb of each update after them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import first_order
from nnkit._torch import after_backward
from nnkit.functional import mhc_post
from nnkit.ops.mhc.multilayer_recompute import multilayer_recompute_forward

# fn, scale, base and the sublayer.
Block = tuple[Tensor, Tensor, Tensor, Callable[[Tensor], Any]]
# The streams, the carried mix, and each sublayer's extras or None.
Outputs = tuple[Tensor, Tensor | None, list[tuple[Any, ...] | None]]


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
            after_backward(self.rebuilt.clear)
        # Backward only moves to earlier blocks, so later streams can go.
        del self.rebuilt[updates:]
        return self.rebuilt[-1] if updates else history[0]

    def _replay(self, history: Sequence[Tensor]) -> list[Tensor]:
        x, ys, posts, combs = history[0], list(history[1::3]), list(history[2::3]), list(history[3::3])
        if self.backend != "eager":
            return multilayer_recompute_forward(self.backend, x, [], ys, posts, combs)
        streams = [x]
        for y, post, comb in zip(ys, posts, combs, strict=True):
            streams.append(mhc_post(y, streams[-1], post, comb))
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


class Rerun(torch.autograd.Function):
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
