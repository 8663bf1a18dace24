"""Rehearsals: a call that is under way, run once more on meta tensors to learn which kernels it is going to need.

They can then compile side by side, those of its backward too. A rehearsal reaches no real tensor and launches nothing,
so one that fails or guesses wrong costs only time.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnkit._signature import PLAIN
from nnkit._torch import tree_leaves


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    has_grad: bool
    autocast: torch.dtype | None


class _Thread(threading.local):
    def __init__(self) -> None:
        # Those not yet rehearsed, outermost first.
        self.calls: list[Call] = []
        self.is_rehearsing = False


_thread = _Thread()


def is_rehearsing() -> bool:
    return _thread.is_rehearsing


@contextlib.contextmanager
def foreseen(function: Callable[..., Any], *arguments: Any) -> Iterator[None]:
    """Says that the block launches what `function(*arguments)` would. That must get every tensor as an argument."""
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    calls = _thread.calls
    calls.append(Call(function, arguments, torch.is_grad_enabled(), autocast))
    try:
        yield
    finally:
        # Inner calls have ended, and `take_calls` takes all or none.
        del calls[-1:]


def take_calls() -> list[Call]:
    """This thread's calls that are yet to be rehearsed, innermost first."""
    calls = _thread.calls[::-1]
    _thread.calls.clear()
    return calls


def rehearse(call: Call) -> None:
    """For a thread of its own, which has none of the caller's hooks and modes, and ends afterwards."""
    _thread.is_rehearsing = True
    torch.set_grad_enabled(call.has_grad)
    torch.set_autocast_enabled("cuda", call.autocast is not None)
    torch.set_autocast_dtype("cuda", call.autocast or torch.float16)
    # The real call raises whatever is a real fault.
    with contextlib.suppress(Exception):
        results = tree_leaves(call.function(*stand_in(call.arguments)))
        tracked = [each for each in results if isinstance(each, Tensor) and each.grad_fn is not None]
        # Anomaly detection cannot look for NaN in a meta tensor, and would blame the op.
        if tracked and not torch.is_anomaly_enabled():
            torch.autograd.backward(tracked, [each.new_empty(each.shape) for each in tracked])


def stand_in(value: Any) -> Any:
    """The value with meta tensors in place of its own."""
    if type(value) in (Tensor, nn.Parameter):
        memory = torch.empty(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device="meta")
        tensor = memory.as_strided(value.shape, value.stride(), value.storage_offset())
        return tensor.detach().requires_grad_(value.requires_grad)
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(map(stand_in, value))
    if callable(value):
        # A sublayer, which must not run twice. It gives what it takes.
        return lambda x: x
    if type(value) is torch.Generator:
        return None
    if type(value) in PLAIN:
        return value
    raise TypeError(f"a {type(value).__name__} may hold real tensors")
