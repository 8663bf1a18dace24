"""mHC blocks on kernels, as a chain of Functions that lie before, between and after the sublayers.

The streams feed the projection, the mix and the update, and autograd would write and sum three gradients for them.
So the update takes the streams detached, beside a stand-in that holds no values, and gives the stand-in its own
output's gradient. The Function that made the stand-in then writes the whole sum in one kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import first_order
from nnkit.functional.mhc.block import run_sublayer
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops.mhc._outputs import coefficients_and_stats, one_stream
from nnkit.ops.mhc.coefficients import coefficients_backward, enter_backward, project_backward
from nnkit.ops.mhc.history import Block, History, Outputs, Replay
from nnkit.ops.mhc.post import post_branch_grads, post_forward
from nnkit.ops.mhc.pre_apply_mix import pre_grad

# The backend, the Sinkhorn rounds, eps and norm_eps.
Settings = tuple[str, int, float, float]


@kernel("block")
def enter_forward(
    x: Tensor, carried: Tensor | None, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """x mixed by `carried`, or else by its own pre; then the outputs of `coefficients_forward`."""
    return one_stream(x), *coefficients_and_stats(x, fn)


@kernel("block")
def enter_inference(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """x mixed by its own pre, post and comb: `enter_forward` without the allocations that serve backward."""
    return one_stream(x), floats(x, *x.shape[:-1]), floats(x, *x.shape[:-1], x.shape[-2])


@kernel("stack")
def transition_forward(
    x: Tensor,
    y: Tensor,
    post: Tensor,
    comb: Tensor,
    carried: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The updated streams, then the outputs of `enter_forward` for them."""
    return like(x), one_stream(x), *coefficients_and_stats(x, fn)


@kernel("stack")
def transition_backward(
    grad_projection: Tensor,
    fn: Tensor,
    x_factor: Tensor,
    pre: Tensor,
    grad_mixed: Tensor,
    comb: Tensor,
    grad_out: Tensor,
    y: Tensor,
    before: Tensor,
    last_post: Tensor,
    last_comb: Tensor,
    carried: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The outputs of `project_backward`, then the gradients of y, last_post, last_comb and, if `carried`, pre."""
    grad_pre = floats(before, *before.shape[:-2], before.shape[-2] if carried else 0)
    return like(before), like(fn), like(y), like(last_post), like(last_comb), grad_pre


def _coefficient_grads(
    ctx: Any, saved: Sequence[Tensor], grad_pre: Tensor, grad_post: Tensor, grad_comb: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    stats, scale, base = saved
    backend, iters, eps, _ = ctx.settings
    return coefficients_backward(backend, stats, scale, base, grad_pre, grad_post, grad_comb, width, iters, eps)


class _Enter(torch.autograd.Function):
    """Streams -> their stand-in, the first sublayer's input, post, comb and, in a single pass, pre."""

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, x: Tensor, carried: Tensor | None, fn: Tensor, scale: Tensor, base: Tensor
    ) -> tuple[Tensor, ...]:
        mixed, pre, post, comb, stats = enter_forward(settings[0], x, carried, fn, scale, base, *settings[1:])
        ctx.settings = settings
        ctx.save_for_backward(x, fn, pre if carried is None else carried, comb, stats, scale, base)
        stand_in = x.new_empty_strided(x.shape, (0,) * x.ndim)
        return (stand_in, mixed, post, comb) if carried is None else (stand_in, mixed, post, comb, pre)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, grad_out: Tensor, grad_mixed: Tensor, grad_post: Tensor, grad_comb: Tensor, *grad_carried_on: Tensor
    ) -> tuple[Tensor | None, ...]:
        x, fn, applied, comb, *small = ctx.saved_tensors
        (backend, iters, eps, _), (stats, scale, base) = ctx.settings, small
        if not grad_carried_on:
            grad_x, *grads = enter_backward(
                backend,
                x,
                fn,
                scale,
                base,
                applied,
                comb,
                stats,
                grad_mixed,
                grad_post,
                grad_comb,
                grad_out,
                iters,
                eps,
            )
            return None, grad_x, None, *grads
        grad_carried = pre_grad(backend, grad_mixed, x)
        grad_projection, x_factor, *grad_small = _coefficient_grads(
            ctx, small, grad_carried_on[0], grad_post, grad_comb, x.shape[-1]
        )
        grad_x, grad_fn = project_backward(
            backend, x, grad_projection, fn, x_factor, applied, grad_mixed, comb, grad_out
        )
        return None, grad_x, grad_carried, grad_fn, *grad_small


class _Transition(torch.autograd.Function):
    """One block's update, then the next block's entry. The new streams are their own stand-in."""

    @staticmethod
    def forward(
        ctx: Any,
        settings: Settings,
        replay: Replay,
        keeps_x: bool,
        stand_in: Tensor,
        before: Tensor,
        y: Tensor,
        last_post: Tensor,
        last_comb: Tensor,
        carried: Tensor | None,
        fn: Tensor,
        scale: Tensor,
        base: Tensor,
        *history: Tensor,
    ) -> tuple[Tensor, ...]:
        x, mixed, pre, post, comb, stats = transition_forward(
            settings[0], before, y, last_post, last_comb, carried, fn, scale, base, *settings[1:]
        )
        # Only the gradient of the block's own mix reads x.
        keeps_x = keeps_x and carried is None
        ctx.settings, ctx.replay, ctx.keeps_x = settings, replay, keeps_x
        own = (fn, pre if carried is None else carried, comb, stats, scale, base)
        ctx.save_for_backward(*own, *history, y, last_post, last_comb, *((x,) if keeps_x else ()))
        return (x, mixed, post, comb) if carried is None else (x, mixed, post, comb, pre)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, grad_out: Tensor, grad_mixed: Tensor, grad_post: Tensor, grad_comb: Tensor, *grad_carried_on: Tensor
    ) -> tuple[Tensor | None, ...]:
        fn, applied, comb, stats, scale, base, *history = ctx.saved_tensors
        backend, single_pass = ctx.settings[0], len(grad_carried_on) > 0
        kept_x, history = (history[-1], history[:-1]) if ctx.keeps_x else (None, history)
        if single_pass:
            grad_pre = grad_carried_on[0]
        else:
            x = ctx.replay.streams(history) if kept_x is None else kept_x
            grad_pre = pre_grad(backend, grad_mixed, x)
        *history, y, last_post, last_comb = history
        before = ctx.replay.streams(history)
        grad_projection, x_factor, *grad_small = _coefficient_grads(
            ctx, (stats, scale, base), grad_pre, grad_post, grad_comb, y.shape[-1]
        )
        grad_x, grad_fn, *grad_update, grad_carried = transition_backward(
            *(backend, grad_projection, fn, x_factor, applied, grad_mixed, comb, grad_out),
            *(y, before, last_post, last_comb, single_pass),
        )
        grads = (grad_x, None, *grad_update, grad_carried if single_pass else None, grad_fn, *grad_small)
        return None, None, None, *grads, *(None,) * len(history)


class _Leave(torch.autograd.Function):
    """The last block's update."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        replay: Replay,
        stand_in: Tensor,
        before: Tensor,
        y: Tensor,
        post: Tensor,
        comb: Tensor,
        *history: Tensor,
    ) -> Tensor:
        ctx.backend, ctx.replay = backend, replay
        ctx.save_for_backward(y, post, *history)
        return post_forward(backend, y, before, post, comb)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, post, *history = ctx.saved_tensors
        grad = grad.contiguous()
        grads = post_branch_grads(ctx.backend, grad, y, ctx.replay.streams(history), post)
        return None, None, grad, None, *grads, *(None,) * len(history)


def _run_sublayer(backend: str, sublayer: Any, mixed: Tensor) -> tuple[Tensor, tuple[Any, ...] | None]:
    y, extra = run_sublayer(sublayer, mixed)
    # Autocast may have made it 16-bit, which TileLang's cpu dialect lacks.
    return y.float() if backend == "tilelang" and y.is_cpu else y, extra


def _infer(settings: Settings, x: Tensor, blocks: Sequence[Block], carried: Tensor | None) -> Outputs:
    """`run_fused` without its Functions, whose cost on the host shows when decoding."""
    backend, extras = settings[0], []
    update: Any = ()
    for fn, scale, base, sublayer in blocks:
        entry: Any = (fn.float(), scale.float(), base.float(), *settings[1:])
        if update:
            x, mixed, pre, post, comb, _ = transition_forward(backend, x, *update, *entry)
        elif carried is None:
            mixed, post, comb = enter_inference(backend, x, *entry)
        else:
            mixed, pre, post, comb, _ = enter_forward(backend, x, carried, *entry)
        y, extra = _run_sublayer(backend, sublayer, mixed)
        carried = None if carried is None else pre
        update = (y, post, comb, carried)
        extras.append(extra)
    return post_forward(backend, y, x, post, comb), carried, extras


def run_fused(
    backend: str,
    x: Tensor,
    blocks: Sequence[Block],
    numbers: tuple[int, float, float],
    carried: Tensor | None,
    recompute: int | None,
) -> Outputs:
    """The definition of mhc_stack, in the memory that `recompute` allows."""
    settings = (backend, *numbers)
    if not torch.is_grad_enabled():
        return _infer(settings, x, blocks, carried)
    history, extras = History(backend, x, recompute), []
    update: tuple[Tensor, ...] = ()
    for fn, scale, base, sublayer in blocks:
        entry = (carried, fn.float(), scale.float(), base.float())
        if update:
            stand_in, mixed, post, comb, *pre = _Transition.apply(
                settings, history.replay, history.keeps_next, *update, *entry, *history.tensors
            )
            x = stand_in
            history.advance(x, *update[2:])
        else:
            stand_in, mixed, post, comb, *pre = _Enter.apply(settings, x, *entry)
        # The streams before need not outlive this point.
        update = ()
        y, extra = _run_sublayer(backend, sublayer, mixed)
        update, carried = (stand_in, x.detach(), y, post, comb), pre[0] if pre else None
        extras.append(extra)
    return _Leave.apply(backend, history.replay, *update, *history.tensors), carried, extras
