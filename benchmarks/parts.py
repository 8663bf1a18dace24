"""Splits the time of one training step among the parts of a model, forward and backward."""

import bisect
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


class Timeline:
    """Which part runs from each mark to the next, on the device's clock. A wait for the host counts too."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []
        # Autograd numbers its nodes as it makes them, so these say which part made each.
        self._first_nodes: list[int] = []

    def mark(self, part: str) -> None:
        if self._marks and self._marks[-1][0] == part:
            return
        moment: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            moment.record()
        self._marks.append((part, moment))
        self._first_nodes.append(torch.autograd._get_sequence_nr())

    @contextlib.contextmanager
    def following(self, parts: Mapping[nn.Module, str]) -> Iterator[None]:
        """Mark the start and end of each module's forward."""
        outer: list[str] = []

        def enter(module: nn.Module, _: Any) -> None:
            outer.append(self._marks[-1][0])
            self.mark(parts[module])

        with contextlib.ExitStack() as hooks:
            for module in parts:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                # Checkpointing ends a recomputation with an exception.
                hooks.enter_context(module.register_forward_hook(lambda *_: self.mark(outer.pop()), always_call=True))
            yield

    def follow_backward(self, loss: Tensor) -> None:
        """Make each node under `loss` mark the part that made it."""
        waiting: list[Any] = [loss.grad_fn]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            part = self._marks[bisect.bisect_right(self._first_nodes, node._sequence_nr()) - 1][0]
            node.register_prehook(lambda _, part=part: self.mark(part))
            # A node with a `variable` only stores a parameter's gradient, and has no number.
            found = {each for each, _ in node.next_functions if each is not None and not hasattr(each, "variable")}
            waiting += found - seen
            seen |= found

    def milliseconds(self) -> dict[str, float]:
        """Ends the timeline."""
        self.mark("")
        if self._on_gpu:
            torch.cuda.synchronize()
        spent: dict[str, float] = defaultdict(float)
        for (part, start), (_, end) in itertools.pairwise(self._marks):
            spent[part] += start.elapsed_time(end) if self._on_gpu else 1000 * (end - start)
        return dict(spent)
