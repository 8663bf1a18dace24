"""Which part of the example's model each kernel of a training step belongs to.

Whenever the step passes from one part to another, in backward too, a marker kernel joins the queue. The device runs its
queue in order, so the kernels after the n-th marker are those of the n-th part. A compiled model is one part, whose
kernels are told apart by name.
"""

import bisect
import contextlib
import functools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import nnkit
from benchmarks import measure
from benchmarks.example import Trainer

_MARGIN_S = 0.05
# The model, apart from nnkit's modules.
_BY_NAME = "by name"
_MODULES = {
    nnkit.MHCExpand: "mHC",
    nnkit.MHCStack: "mHC",
    nnkit.MHCHead: "mHC",
    nnkit.Experts: "experts",
    nnkit.SwiGLU: "experts",
    nnkit.Router: "routing",
    nnkit.NgramHash: "Engram",
    nnkit.Engram: "Engram",
}
# Paths under nnkit/kernels/triton. The first that matches counts.
_SOURCES = {
    "mhc/": "mHC",
    "moe/experts": "experts",
    "activation/": "experts",
    "moe/": "routing",
    "engram/": "Engram",
    "partial_sums": "mHC",
}
_NAMES = {
    "^triton_": "fused by the compiler",
    "sdpa|flash|fmha|attention|cudnn": "attention",
    "GroupProblemShape|grouped": "experts",
    "nvjet|gemm|gemv|cutlass|cublas|xmma": "dense products",
}


@functools.cache
def _nnkit_kernels() -> dict[str, str]:
    root, parts = Path(nnkit.__file__).parent / "kernels/triton", dict[str, str]()
    for prefix, part in _SOURCES.items():
        for path in root.glob(f"{prefix}*.py"):
            parts = dict.fromkeys(re.findall(r"^def (\w+)", path.read_text(encoding="utf-8"), re.M), part) | parts
    return parts


def part_of(marked: str, kernel: str) -> str:
    if marked != _BY_NAME:
        return marked
    named = (part for pattern, part in _NAMES.items() if re.search(pattern, kernel, re.IGNORECASE))
    return _nnkit_kernels().get(kernel) or next(named, "norms, rotary, casts")


class Marks:
    """Calls `launch` whenever the part changes. `parts` lists the part that each call began."""

    def __init__(self, launch: Callable[[], object]) -> None:
        self._launch, self._open = launch, ["other"]
        self.parts: list[str] = []
        # Autograd numbers its nodes as forward makes them. Each entry is a part's first number.
        self._numbered: list[tuple[int, str]] = []

    def mark(self, part: str) -> None:
        if self.parts[-1:] != [part]:
            self.parts.append(part)
            self._launch()

    def _change(self, entered: str | None) -> None:
        self._open = self._open[:-1] if entered is None else [*self._open, entered]
        self._numbered.append((torch.autograd._get_sequence_nr(), self._open[-1]))
        self.mark(self._open[-1])

    def _within(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            self._change(part)
            result = function(*args, **kwargs)
            self._change(None)
            return result

        return marked

    def _follow_backward(self, loss: Tensor) -> Tensor:
        waiting: list[Any] = [loss.grad_fn]
        seen = set()
        while waiting:
            node = waiting.pop()
            # A leaf's node has no number.
            if node is not None and node not in seen and not hasattr(node, "variable"):
                seen.add(node)
                at = bisect.bisect_right(self._numbered, node._sequence_nr(), key=lambda entry: entry[0]) - 1
                node.register_prehook(lambda _, part=self._numbered[at][1]: self.mark(part))
                waiting += [earlier for earlier, _ in node.next_functions]
        return loss

    @contextlib.contextmanager
    def on(self, trainer: Trainer, is_compiled: bool) -> Iterator[None]:
        # `forward` is replaced, not hooked, and never a block's: either would keep the stack from fusing its blocks.
        modules: list[tuple[nn.Module, str]] = []
        for module in () if is_compiled else trainer.model.modules():
            if isinstance(module, nnkit.MHCBlock):
                modules.append((module.sublayer, _BY_NAME))
            elif type(module) in _MODULES:
                modules.append((module, _MODULES[type(module)]))
        calls: list[tuple[object, str, str]] = [(module, "forward", part) for module, part in modules]
        calls += [(nnkit, "clip_grad_norm_", "clipping"), (trainer, "balance", "routing")]
        calls += [(each, "step", type(each).__name__.removesuffix("Optimizer")) for each in trainer.optimizers]
        loss = self._within(_BY_NAME, trainer.loss)
        with contextlib.ExitStack() as undo:
            undo.enter_context(mock.patch.object(trainer, "loss", lambda batch: self._follow_backward(loss(batch))))
            for owner, name, part in calls:
                undo.enter_context(mock.patch.object(owner, name, self._within(part, getattr(owner, name))))
            yield


def profile_step(trainer: Trainer, is_compiled: bool) -> dict[str, Any]:
    """One step's ms in each part, and in its longest kernels."""
    # `measure` splits a profile wherever a complex tensor is filled.
    marker = torch.empty(1, dtype=torch.complex64, device=trainer.device)
    marks = Marks(lambda: marker.fill_(1))

    def step() -> None:
        # The profiler may drop kernels at the edges of its window, and every marker counts.
        time.sleep(_MARGIN_S)
        marks.mark("other")
        trainer.step()
        marker.fill_(1)
        torch.cuda.synchronize()
        time.sleep(_MARGIN_S)

    with marks.on(trainer, is_compiled):
        stretches = measure._profiled(step, lambda: None, 1)
    if len(stretches) != len(marks.parts):
        raise RuntimeError(f"the profile: expected {len(marks.parts)} markers, got {len(stretches)}")
    parts, kernels = defaultdict[str, float](float), defaultdict[str, float](float)
    for marked, stretch in zip(marks.parts, stretches, strict=True):
        for kernel, spent_us in stretch.items():
            part = part_of(marked, kernel)
            parts[part] += spent_us / 1000
            kernels[f"{part}: {kernel[:120]}"] += spent_us / 1000
    return {"parts_ms": _longest(parts, len(parts)), "kernels_ms": _longest(kernels, 60)}


def _longest(times: dict[str, float], count: int) -> dict[str, float]:
    return {name: round(times[name], 3) for name in sorted(times, key=times.__getitem__, reverse=True)[:count]}
