"""Joins a forward and a backward function into a differentiable one."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

R = TypeVar("R")


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def first_order(backward: Callable[..., R]) -> Callable[..., R]:
    """Refuse to record a backward pass. torch's `once_differentiable` lets some second derivatives come out wrong."""

    def guarded(ctx: Any, *grads: Tensor) -> R:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError('create_graph=True needs nnkit.use_backend("eager"), and stacks without recompute')
        return backward(ctx, *grads)

    return guarded


def differentiable(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    *,
    wrt: Sequence[str],
    returns: Sequence[str] = ("out",),
    keeps: Sequence[str] = (),
    higher_order: bool = False,
) -> Callable[..., Any]:
    """`forward`, as a node of the autograd graph if one of its arguments `wrt` needs a gradient.

    `forward` gives the results named in `returns`, which the caller gets, and then those in `keeps`. If its last
    parameter is `save`, the caller leaves that out, and it says whether `keeps` will be read.

    `backward` gives the gradients of `wrt`. Its parameters say by their names what is saved for it: any of forward's
    arguments and results. It may also ask for `grad`, the first result's gradient; `grad_<result>`, another's; and
    `wanted`, a bool for each of `wrt`.
    """
    inputs, asked = list(inspect.signature(forward).parameters), inspect.signature(backward).parameters
    saving = inputs[-1] == "save"
    inputs, several = inputs[: len(inputs) - saving], len(returns) + len(keeps) > 1
    known, incoming = [*inputs, *returns, *keeps], ["grad", *(f"grad_{name}" for name in returns[1:])]
    tensors = [name for name in asked if name in known and asked[name].annotation in (Tensor, Tensor | None)]
    settings = [name for name in asked if name in known and name not in tensors]
    if unclear := [name for name in settings if re.search("Tensor|Any|empty", str(asked[name].annotation))]:
        # Kept as a setting, a tensor would pass by autograd's version checks and saved-tensor hooks.
        raise TypeError(f"backward: expected {unclear} annotated as Tensor, Tensor | None or a type of setting")

    # Names are resolved here, once. A call only picks by position.
    tensors_at, settings_at, wrt_at = ([known.index(name) for name in names] for names in (tensors, settings, wrt))
    order = [[*incoming, *tensors, *settings, "wanted"].index(name) for name in asked]
    has_unused, selective, count = any(name not in asked for name in incoming), "wanted" in asked, len(returns)

    def returned(made: Any) -> Any:
        return made if not several else made[0] if count == 1 else tuple(made[:count])

    def run_forward(ctx: Any, *arguments: Any) -> Any:
        made = forward(*arguments, True) if saving else forward(*arguments)
        values = (*arguments, *made) if several else (*arguments, made)
        ctx.save_for_backward(*[values[at] for at in tensors_at])
        ctx.settings = [values[at] for at in settings_at]
        if has_unused and not torch.compiler.is_compiling():
            # Zeros for their gradient would cost a launch.
            ctx.set_materialize_grads(False)
        return returned(made)

    def run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        by_input: list[Tensor | None] = [None] * len(inputs)
        if grads[0] is not None:
            wanted = [not selective or ctx.needs_input_grad[at] for at in wrt_at]
            values = (*grads, *ctx.saved_tensors, *ctx.settings, wanted)
            found = backward(*[values[at] for at in order])
            for at, grad, wants in zip(wrt_at, found if len(wrt_at) > 1 else (found,), wanted, strict=True):
                by_input[at] = grad if wants else None
        return tuple(by_input)

    methods = {"forward": run_forward, "backward": run_backward if higher_order else first_order(run_backward)}
    # Profiles and `grad_fn` show this name.
    title = forward.__name__.removesuffix("_forward").title().replace("_", "")
    node: Any = type(title, (torch.autograd.Function,), {name: staticmethod(each) for name, each in methods.items()})

    def call(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            for at in wrt_at:
                if arguments[at].requires_grad:
                    return node.apply(*arguments)
        return returned(forward(*arguments, False) if saving else forward(*arguments))

    return call
