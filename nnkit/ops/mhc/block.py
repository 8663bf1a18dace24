"""mHC blocks as a chain of Functions, one between each two sublayers.

The streams feed the projection, the mix and the update, and autograd would write and sum three
gradients for them. Instead the Function that updates the streams sends its own output's gradient back
along a private edge, the wire. The Function that the streams entered by writes the whole sum in one kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit.functional import mhc as eager
from nnkit.functional import stack as eager_stack
from nnkit.ops._kernel import first_order, selector
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc import _kernels as kernels
from nnkit.ops.mhc.composed import STEP_KERNELS, Outputs, run_steps
from nnkit.ops.mhc.history import Block, History, Replay

_BLOCK_KERNELS = (kernels.enter_forward, kernels.coefficients_backward, kernels.project_backward, kernels.post_forward)
_select_block = selector("mhc_block", *_BLOCK_KERNELS, kernels.mix_forward, or_of=STEP_KERNELS)
_STACK_KERNELS = (*_BLOCK_KERNELS, kernels.mix_forward, kernels.border_backward, kernels.multilayer_recompute)
_select_stack = selector("mhc_stack", *_STACK_KERNELS, or_of=STEP_KERNELS)


class _Settings(NamedTuple):
    backend: str
    iters: int
    eps: float
    norm_eps: float


def _coefficient_grads(
    ctx: Any, saved: Sequence[Tensor], grad_pre: Tensor, grad_post: Tensor, grad_comb: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    stats, scale, base = saved
    backend, iters, eps, _ = ctx.settings
    return kernels.coefficients_backward(backend, stats, scale, base, grad_pre, grad_post, grad_comb, width, iters, eps)


class _Enter(torch.autograd.Function):
    """Streams -> the wire, the first sublayer's input, post, comb and, in a single pass, pre."""

    @staticmethod
    def forward(
        ctx: Any, settings: _Settings, x: Tensor, carried: Tensor | None, fn: Tensor, scale: Tensor, base: Tensor
    ) -> tuple[Tensor, ...]:
        mixed, stats, pre, post, comb = kernels.enter_forward(
            settings.backend, x, carried, fn, scale, base, *settings[1:]
        )
        ctx.settings = settings
        ctx.save_for_backward(x, fn, pre if carried is None else carried, comb, stats, scale, base)
        wire = x.new_empty_strided(x.shape, (0,) * x.ndim)
        return (wire, mixed, post, comb) if carried is None else (wire, mixed, post, comb, pre)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, grad_out: Tensor, grad_mixed: Tensor, grad_post: Tensor, grad_comb: Tensor, *grad_carried_on: Tensor
    ) -> tuple[Tensor | None, ...]:
        x, fn, applied, comb, *small = ctx.saved_tensors
        backend = ctx.settings.backend
        grad_applied = kernels.mix_coefficient_grad(backend, grad_mixed, x)
        grad_pre, grad_carried = (grad_carried_on[0], grad_applied) if grad_carried_on else (grad_applied, None)
        grad_projection, x_factor, *grad_small = _coefficient_grads(
            ctx, small, grad_pre, grad_post, grad_comb, x.shape[-1]
        )
        grad_x, grad_fn = kernels.project_backward(
            backend, x, grad_projection, fn, x_factor, applied, grad_mixed, comb, grad_out
        )
        return None, grad_x, grad_carried, grad_fn, *grad_small


class _Border(torch.autograd.Function):
    """One block's update, then the next block's entry. The new streams are their own wire."""

    @staticmethod
    def forward(
        ctx: Any,
        settings: _Settings,
        replay: Replay,
        keeps_x: bool,
        wire: Tensor,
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
        x, mixed, stats, pre, post, comb = kernels.border_forward(
            settings.backend, before, y, last_post, last_comb, carried, fn, scale, base, *settings[1:]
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
        backend, single_pass = ctx.settings.backend, len(grad_carried_on) > 0
        kept_x, history = (history[-1], history[:-1]) if ctx.keeps_x else (None, history)
        if single_pass:
            grad_pre = grad_carried_on[0]
        else:
            x = ctx.replay.streams(history) if kept_x is None else kept_x
            grad_pre = kernels.mix_coefficient_grad(backend, grad_mixed, x)
        *history, y, last_post, last_comb = history
        before = ctx.replay.streams(history)
        grad_projection, x_factor, *grad_small = _coefficient_grads(
            ctx, (stats, scale, base), grad_pre, grad_post, grad_comb, y.shape[-1]
        )
        grad_x, grad_fn, *grad_update, grad_carried = kernels.border_backward(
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
        wire: Tensor,
        before: Tensor,
        y: Tensor,
        post: Tensor,
        comb: Tensor,
        *history: Tensor,
    ) -> Tensor:
        ctx.backend, ctx.replay = backend, replay
        ctx.save_for_backward(y, post, *history)
        return kernels.post_forward(backend, y, before, post, comb)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, post, *history = ctx.saved_tensors
        grad = grad.contiguous()
        grads = kernels.post_branch_grads(ctx.backend, grad, y, ctx.replay.streams(history), post)
        return None, None, grad, None, *grads, *(None,) * len(history)


def _infer(settings: _Settings, x: Tensor, blocks: Sequence[Block], carried: Tensor | None) -> Outputs:
    """`_run` without its Functions, whose cost on the host shows when decoding."""
    backend, numbers = settings.backend, settings[1:]
    y: Any = None
    post: Any = None
    comb: Any = None
    extras = []
    for fn, scale, base, sublayer in blocks:
        entry = (carried, fn.float(), scale.float(), base.float(), *numbers)
        if y is not None:
            x, mixed, _, pre, post, comb = kernels.border_forward(backend, x, y, post, comb, *entry)
        else:
            mixed, _, pre, post, comb = kernels.enter_forward(backend, x, *entry)
        y, extra = eager.run_sublayer(sublayer, mixed)
        carried = None if carried is None else pre
        extras.append(extra)
    return kernels.post_forward(backend, y, x, post, comb), carried, extras


def _run(
    settings: _Settings,
    x: Tensor,
    blocks: Sequence[Block],
    carried: Tensor | None,
    recompute: int | None,
) -> Outputs:
    x, extras = x.contiguous(), []
    if settings.backend != "triton":
        return run_steps(settings.backend, x, blocks, settings[1:], carried, recompute)
    if not torch.is_grad_enabled():
        return _infer(settings, x, blocks, carried)
    history = History(settings.backend, x, recompute)
    update: tuple[Tensor, ...] = ()
    for fn, scale, base, sublayer in blocks:
        entry = (carried, fn.float(), scale.float(), base.float())
        if update:
            wire, mixed, post, comb, *pre = _Border.apply(
                settings, history.replay, history.keeps_next, *update, *entry, *history.tensors
            )
            x = wire
            history.advance(x, *update[2:])
        else:
            wire, mixed, post, comb, *pre = _Enter.apply(settings, x, *entry)
        # The streams before need not outlive this point.
        update = ()
        y, extra = eager.run_sublayer(sublayer, mixed)
        update, carried = (wire, x.detach(), y, post, comb), pre[0] if pre else None
        extras.append(extra)
    return _Leave.apply(settings.backend, history.replay, *update, *history.tensors), carried, extras


def mhc_block(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sublayer: Callable[[Tensor], Any],
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Any:
    """`nnkit.functional.mhc_block`, three passes over the streams in each direction."""
    eager.check_mhc_block(x, fn, scale, base, sublayer, sinkhorn_iters, eps, norm_eps)
    backend = _select_block(x, fn, scale, base, limit=stream_limit(x.shape[-2], x.shape[-1], sinkhorn_iters))
    if backend == "eager":
        return eager.mhc_block(x, fn, scale, base, sublayer, sinkhorn_iters, eps, norm_eps)
    settings = _Settings(backend, sinkhorn_iters, float(eps), float(norm_eps))
    x, _, (extra,) = _run(settings, x, [(fn, scale, base, sublayer)], None, None)
    return x if extra is None else (x, *extra)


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
    """`nnkit.functional.mhc_stack`, with each update fused into the next block in both directions."""
    lists, numbers = (fns, scales, bases, sublayers), (sinkhorn_iters, eps, norm_eps)
    eager_stack.check_mhc_stack(x, *lists, *numbers, pre, recompute)
    tensors = (x, *fns, *scales, *bases, *(() if pre is None else (pre,)))
    backend = _select_stack(*tensors, limit=stream_limit(x.shape[-2], x.shape[-1], sinkhorn_iters))
    # Without gradients, a history would only hold on to memory.
    recompute = recompute if torch.is_grad_enabled() else None
    # The compiler chooses for itself what to keep of the definition.
    if backend == "eager" and (recompute is None or torch.compiler.is_compiling()):
        return eager_stack.mhc_stack(x, *lists, *numbers, pre=pre)
    blocks = list(zip(*lists, strict=True))
    x, pre, extras = _run(_Settings(backend, sinkhorn_iters, float(eps), float(norm_eps)), x, blocks, pre, recompute)
    return x, pre, [extra or () for extra in extras]
