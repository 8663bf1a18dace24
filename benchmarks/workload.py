"""What is measured: a workload names a problem, and a step is one contender's way to run it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tests.harness import tensors_in, upstream

FORWARD, TRAINING, GRAPH = "forward", "forward+backward", "graph"
STEP, GRAPH_STEP = "step", "graph_step"

Result = dict[str, Any]
Build = Callable[["Workload", torch.device], "Step"]
Measure = Callable[["Workload", torch.device, str], Iterable[Result]]


class Step:
    """A call with its inputs in place. Given `leaves`, it runs backward too, on random gradients made here."""

    def __init__(self, forward: Callable[[], Any], leaves: Sequence[Tensor] = (), **facts: int) -> None:
        self._forward, self._leaves = forward, [leaf.requires_grad_() for leaf in leaves]
        self._incoming = upstream(self.forward()) if leaves else []
        # Recorded beside its times.
        self.facts = facts

    def forward(self) -> list[Tensor]:
        with torch.set_grad_enabled(bool(self._leaves)):
            outputs = tensors_in(self._forward())
        return [output for output in outputs if output.requires_grad or not self._leaves]

    def __call__(self) -> Sequence[Tensor]:
        outputs = self.forward()
        if not self._leaves:
            return outputs
        return torch.autograd.grad(outputs, self._leaves, self._incoming, allow_unused=True)


def _word(name: str, value: Any) -> str:
    if isinstance(value, (torch.dtype, str)):
        return str(value).removeprefix("torch.")
    if isinstance(value, float):
        return f"{name}={value:g}"
    return name if value is True else f"{name}={value}"


@dataclass(frozen=True)
class Workload:
    # Where the page shows it.
    table: str
    name: str
    mode: str
    tokens: int
    sizes: dict[str, Any]
    # For each contender, what makes its step. None if there is no step to compile.
    contenders: Mapping[str, Build | None]
    dtype: torch.dtype = torch.bfloat16
    floor_bytes: int | None = None
    # Times are divided by this.
    blocks: int = 1
    # The key of the workload whose times this one is compared with.
    baseline: str | None = None
    # Makes a step whose elapsed time is taken in turns with this one's, because the two differ by less than the drift.
    rival: Build | None = None
    # One of many shapes, which are timed briefly and without a pass for memory.
    brief: bool = False
    # Replaces the timing of a step. It gets a fresh process, and yields the result in parts, which outlast a crash.
    measure: Measure | None = None
    # If False, `measure` runs in the process of the workloads with the same `kernels`, after those before it.
    fresh: bool = True
    # Workloads with equal values, or else equal sizes, use the same kernels. So they go to the same process.
    kernels: Hashable = None
    # So many tokens are enough to compile it. With 0, it compiles as it is measured.
    compile_tokens: int | None = None
    # Roughly the device memory that it needs to compile. This only limits how many workloads compile at once.
    footprint: int = 0
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> str:
        """The sizes, and then the other settings, less those that are None."""
        numbers = [size for size in (self.tokens, *self.sizes.values()) if type(size) is int]
        words = [_word(name, size) for name, size in self.sizes.items() if size is not None and type(size) is not int]
        return ",".join(["x".join(map(str, numbers)), *words])

    @property
    def key(self) -> str:
        return f"{self.name}/{self.shape}/{_word('dtype', self.dtype)}/{self.mode}"

    def record(self) -> dict[str, Any]:
        names = ("name", "mode", "shape", "sizes", "floor_bytes", "baseline", "details")
        return {name: getattr(self, name) for name in names}
