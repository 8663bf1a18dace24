"""What is measured: a workload names a problem, and a step is one contender's way to run it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tests.harness import tensors_in, upstream

FORWARD, TRAINING, GRAPH, STEP = "forward", "forward+backward", "graph", "training step"


class Step:
    """A call with its inputs in place. Given `leaves`, it runs backward too, on random gradients made here."""

    def __init__(self, forward: Callable[[], Any], leaves: Sequence[Tensor] = ()) -> None:
        self._forward, self._leaves = forward, [leaf.requires_grad_() for leaf in leaves]
        self._incoming = upstream(self.forward()) if leaves else []
        # Recorded beside its times.
        self.facts: dict[str, int] = {}

    def forward(self) -> list[Tensor]:
        with torch.set_grad_enabled(bool(self._leaves)):
            outputs = tensors_in(self._forward())
        return [output for output in outputs if output.requires_grad or not self._leaves]

    def __call__(self) -> Sequence[Tensor]:
        outputs = self.forward()
        if not self._leaves:
            return outputs
        return torch.autograd.grad(outputs, self._leaves, self._incoming, allow_unused=True)


def layer_step(layer: nn.Module, x: Tensor) -> Step:
    """A forward pass, which also records the size of the layer's state dict."""
    step = Step(lambda: layer(x))
    step.facts["weight_bytes"] = sum(tensor.nbytes for tensor in tensors_in(layer.state_dict()))
    return step


@dataclass(frozen=True)
class Grid:
    """Marks one of many shapes of an op. Every contender times it briefly, and without a pass for memory."""

    # Makes the arguments, which are the same for every contender.
    inputs: Callable[["Workload", torch.device], dict[str, Any]]
    # Workloads with the same value use the same kernels.
    kernels: Hashable
    # So many tokens are enough to compile them.
    compile_tokens: int


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _setting(name: str, value: Any) -> str:
    if isinstance(value, torch.dtype):
        return _dtype_name(value)
    if isinstance(value, float):
        return f"{name}={value:g}"
    return value if isinstance(value, str) else name if value is True else f"{name}={value}"


@dataclass(frozen=True)
class Workload:
    # An op of the case table, unless `build` is given.
    name: str
    mode: str
    tokens: int
    sizes: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    floor_bytes: int | None = None
    # Roughly the device memory that it needs to compile. This only limits how many workloads compile at once.
    footprint: int = 0
    # So few tokens that the launches matter more than the bytes.
    decoding: bool = False
    # Times are divided by this.
    blocks: int = 1
    # Makes nnkit's step, for a workload that is not in the case table.
    build: Callable[["Workload", torch.device], Step] | None = None
    # `build` runs on the eager backend too.
    builds_eager: bool = False
    # Makes a step whose elapsed time is taken in turns with this one's, because the two differ by less than the drift.
    rival: Callable[["Workload", torch.device], Step] | None = None
    # The key of the workload whose times this one is compared with.
    baseline: str | None = None
    grid: Grid | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> str:
        """The sizes, and then the other settings, less those that are None."""
        numbers = [size for size in (self.tokens, *self.sizes.values()) if type(size) is int]
        words = [
            _setting(name, size) for name, size in self.sizes.items() if size is not None and type(size) is not int
        ]
        return ",".join(["x".join(map(str, numbers)), *words])

    @property
    def dtype_name(self) -> str:
        return _dtype_name(self.dtype)

    @property
    def key(self) -> str:
        return f"{self.name}/{self.shape}/{self.dtype_name}/{self.mode}"

    def record(self) -> dict[str, Any]:
        names = ("name", "mode", "shape", "tokens", "floor_bytes", "decoding", "blocks", "baseline", "details")
        return {name: getattr(self, name) for name in names} | {"sizes": self.sizes, "dtype": self.dtype_name}
