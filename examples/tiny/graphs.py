"""CUDA graphs, which spare the host from launching each of a step's kernels."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

import nnkit
from tiny.settings import Settings

Result = TypeVar("Result")


def why_not(settings: Settings, device: torch.device) -> str | None:
    """Why the model cannot be captured, or None if it can. A graph never lets the host wait."""
    if device.type != "cuda":
        return f"expected a CUDA device, got {device}"
    if settings.host_tables:
        return "the lookups of --host-tables make the host wait"
    if nnkit.backend_for(device) == "triton" or not settings.moe:
        return None
    # Without torch's grouped product, the eager experts read their loads on the host.
    is_grouped = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
    if is_grouped and settings.dtype == "bfloat16":
        return None
    return f"on this GPU the eager experts make the host wait in {settings.dtype}; use --backend triton or --no-moe"


def warm_up(stream: torch.cuda.Stream, call: Callable[[], Result]) -> Result:
    """Kernels compile, and libraries set themselves up for the stream, in a call that is not captured."""
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        result = call()
    current.wait_stream(stream)
    return result


def capture(stream: torch.cuda.Stream, call: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Record `call` without running its kernels. Each replay overwrites the tensors that it returns."""
    # A dead graph that is collected during a capture spoils it.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    # Under torchrun, NCCL's watchdog thread goes on calling CUDA.
    with torch.cuda.device(stream.device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        return graph, call()


class ReplayedStep:
    """Stands in for a function that trains on a batch, ends with `zero_grad()`, and returns measurements.

    The first call runs it, the second captures it, and from then on a call is one launch. No step is taken twice.
    """

    def __init__(self, function: Callable[[Tensor], dict[str, Tensor]], device: torch.device) -> None:
        self.function, self.stream = function, torch.cuda.Stream(device)
        self.batch: Tensor | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Tensor) -> dict[str, Tensor]:
        if self.batch is None:
            first = self.batch = batch.clone()
            return warm_up(self.stream, lambda: self.function(first))
        if batch.shape != self.batch.shape:
            raise ValueError(f"expected a batch of shape {tuple(self.batch.shape)}, got {tuple(batch.shape)}")
        held = self.batch.copy_(batch)
        if self.graph is None:
            self.graph, self.measurements = capture(self.stream, lambda: self.function(held))
        self.graph.replay()
        return self.measurements
