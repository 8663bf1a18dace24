"""The time that the device spends in each kernel, call by call or part by part of a model.

A marker kernel joins the queue at each boundary. The device runs its queue in order, so the kernels after the n-th
marker are those of the n-th call or part.
"""

import bisect
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.workload import Result

Call = Callable[[], object]
# The µs under each name. A Counter holds floats too, though its annotations say integers.
Times = Counter[str]

_MARGIN_S = 0.05


def marker(size_bytes: int) -> Call:
    # No contender fills a complex tensor, so the kernel is known by its name.
    buffer = torch.empty(size_bytes // 8, dtype=torch.complex64, device="cuda")
    return lambda: buffer.fill_(1)


def busy_times(activities: Iterable[tuple[float, float, str]]) -> list[Times]:
    """The µs in each kernel, for each stretch between two markers. An activity is a start, an end and a name."""
    stretches: list[Times] = []
    busy_until = float("-inf")
    for start, end, name in sorted(activities):
        if "FillFunctor" in name and "complex" in name:
            stretches.append(Counter())
        elif stretches:
            # A dependent launch starts before its predecessor ends. The overlap counts once.
            stretches[-1][name] += max(0.0, end - max(start, busy_until))  # type: ignore[assignment]
        busy_until = max(busy_until, end)
    return stretches[:-1]


def profiled(call: Call, mark: Call, repeats: int) -> list[Times]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            mark()
            call()
        mark()
        torch.cuda.synchronize()
    return busy_times(
        (event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    )


class Marks:
    """Calls `launch` whenever a step passes from one part to another, in backward too. `parts` lists them in turn."""

    def __init__(self, launch: Call) -> None:
        self._launch = launch
        self.parts: list[str] = []
        # Autograd numbers its nodes as forward makes them. This is the first number of each of `parts`.
        self._first_nodes: list[int] = []

    def mark(self, part: str) -> None:
        if self.parts[-1:] != [part]:
            self.parts.append(part)
            self._first_nodes.append(torch.autograd._get_sequence_nr())
            self._launch()

    def _within(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            outer = self.parts[-1]
            self.mark(part)
            # Checkpointing ends a recomputation with an exception.
            try:
                return function(*args, **kwargs)
            finally:
                self.mark(outer)

        return marked

    def _follow(self, loss: Tensor) -> None:
        """Make each node under `loss` mark the part that made it."""
        waiting: list[Any] = [loss.grad_fn]
        seen = set()
        while waiting:
            node = waiting.pop()
            # A node with a `variable` only stores a parameter's gradient, and has no number.
            if node is not None and node not in seen and not hasattr(node, "variable"):
                seen.add(node)
                part = self.parts[bisect.bisect_right(self._first_nodes, node._sequence_nr()) - 1]
                node.register_prehook(lambda _, part=part: self.mark(part))
                waiting += [earlier for earlier, _ in node.next_functions]

    @contextlib.contextmanager
    def on(self, calls: Iterable[tuple[object, str, str]]) -> Iterator[None]:
        """Each of `calls` is an object, the name of one of its functions, and the part that this function runs."""
        backward = Tensor.backward

        def marked_backward(loss: Tensor) -> None:
            self._follow(loss)
            self._within("other", backward)(loss)

        with contextlib.ExitStack() as undo:
            undo.enter_context(mock.patch.object(Tensor, "backward", marked_backward))
            for owner, name, part in calls:
                undo.enter_context(mock.patch.object(owner, name, self._within(part, getattr(owner, name))))
            self.mark("other")
            yield


def by_part(
    step: Call, calls: list[tuple[object, str, str]], part_of: Callable[[str, str], str] = lambda part, _: part
) -> Result:
    """One step's ms in each part, longest first. `part_of(part, kernel)` may move a kernel to another."""
    mark = marker(8)
    marks = Marks(mark)

    def marked_step() -> None:
        # The profiler may drop kernels at the edges of its window, and every marker counts.
        time.sleep(_MARGIN_S)
        with marks.on(calls):
            step()
        mark()
        torch.cuda.synchronize()
        time.sleep(_MARGIN_S)

    stretches = profiled(marked_step, lambda: None, 1)
    if len(stretches) != len(marks.parts):
        raise RuntimeError(f"the profile: expected {len(marks.parts)} markers, got {len(stretches)}")
    parts: Times = Counter()
    for marked, stretch in zip(marks.parts, stretches, strict=True):
        for kernel, spent_us in stretch.items():
            parts[part_of(marked, kernel)] += spent_us
    return {"parts_ms": {part: round(spent_us / 1000, 3) for part, spent_us in parts.most_common()}}
