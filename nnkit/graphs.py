"""CUDA graphs, which spare the host from launching each of a step's kernels."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._shards import is_distributed
from nnkit.backend import backend_for
from nnkit.functional.moe.grouped import is_grouped_on_device
from nnkit.modules._engram_table import EngramTable
from nnkit.modules._roles import LikeExperts
from nnkit.modules.moe import Experts

Result = TypeVar("Result")


class Graphed(Generic[Result]):
    """Stands in for a function of tensors, such as a training step or a decoding step, and replays it as one launch.

    The first call runs the function, the second captures it and replays, and later ones only replay. No call runs
    twice. The arguments are copied to `device`, and must keep their number, shapes and dtypes. The tensors that
    come back are overwritten by the next call.

    A replay repeats the kernels and none of the Python, so all that changes between calls must be in an argument,
    or in a tensor on the device that is updated in place.
    """

    _result: Result

    def __init__(self, function: Callable[..., Result], device: torch.device | str) -> None:
        if not callable(function):
            raise TypeError(f"function: expected a callable, got {type(function).__name__}")
        if torch.device(device).type != "cuda":
            raise ValueError(f"device: expected a CUDA device, got {device}")
        self.function, self._stream = function, torch.cuda.Stream(device)
        self.device: torch.device = self._stream.device
        self._held: list[Tensor] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Tensor) -> Result:
        self._check(arguments)
        held = self._held
        if held is None:
            # An inference tensor could not be written by a later call outside that mode.
            with torch.inference_mode(False):
                held = [torch.empty(each.shape, dtype=each.dtype, device=self.device) for each in arguments]
        for target, each in zip(held, arguments, strict=True):
            # Pageable memory has been read when this returns. Pinned memory would be read after its owner reused it.
            target.copy_(each, non_blocking=not (each.is_cpu and each.is_pinned()))
        if self._held is None:
            result = self._warm_up(held)
            self._held = held
            return result
        if self._graph is None:
            self._graph, self._result = self._capture(held)
        self._graph.replay()
        return self._result

    def _check(self, arguments: Sequence[Tensor]) -> None:
        if self._held is not None and len(arguments) != len(self._held):
            raise ValueError(f"arguments: expected {len(self._held)}, as in the first call, got {len(arguments)}")
        for position, each in enumerate(arguments):
            name = f"arguments[{position}]"
            if not isinstance(each, Tensor):
                raise TypeError(f"{name}: expected a tensor, got {type(each).__name__}")
            if each.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name}: expected a detached tensor, as no gradient leaves a graph, got requires_grad"
                )
            first = each if self._held is None else self._held[position]
            if each.dtype != first.dtype:
                raise ValueError(f"{name}: expected dtype {first.dtype}, as in the first call, got {each.dtype}")
            check.tensor(name, each, first.shape, dtypes=(first.dtype,))

    def _warm_up(self, held: list[Tensor]) -> Result:
        """Kernels compile, and libraries set themselves up for the stream, in a call that is not captured."""
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                return self.function(*held)
        finally:
            current.wait_stream(self._stream)

    def _capture(self, held: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Record a call without running its kernels."""
        # A dead graph that is collected during a capture spoils it.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        # An autocast around the calls keeps its copies of the weights. The graph must make its own, and lend none.
        torch.clear_autocast_cache()
        try:
            # Under torchrun, NCCL's watchdog thread goes on calling CUDA.
            with (
                torch.cuda.device(self.device),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                return graph, self.function(*held)
        finally:
            torch.clear_autocast_cache()


def why_not_graphed(model: nn.Module, dtype: torch.dtype) -> str | None:
    """Why a step of `model` cannot be captured under the current backend, or None. A graph never lets the host wait.

    `dtype` is that of the matrix products: autocast's, or else the weights'. What a module of your own does in its
    forward is not seen.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    check.choice("dtype", dtype, check.FLOATS)
    modules = dict(model.named_modules(prefix="model"))
    hosted = [path for path, module in modules.items() if isinstance(module, EngramTable) and module.on_host]
    tensors = [
        tensor
        for path, module in modules.items()
        if path not in hosted
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    ]
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) != 1 or tensors[0].device.type != "cuda":
        return f"expected a model on one CUDA device, got {' and '.join(devices) or 'one without tensors'}"
    if hosted:
        return f"{hosted[0]} is an Engram table with storage='host', whose lookups make the host wait"
    if any(map(is_distributed, tensors)):
        return "the model is sharded, and the host directs the exchanges between its ranks"
    reasons = (_why_waits(path, module, tensors[0].device, dtype) for path, module in modules.items())
    return next(filter(None, reasons), None)


def _why_waits(path: str, module: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    is_table = isinstance(module, (EngramTable, nn.Embedding, nn.EmbeddingBag))
    if is_table and module.sparse and module.weight.requires_grad:
        return f"{path} is a table with sparse=True, whose gradient makes the host wait"
    if not isinstance(module, (Experts, LikeExperts)):
        return None
    # The kernels decline float64. TileLang's experts have the eager ones' products.
    backend = "eager" if dtype == torch.float64 else backend_for(device)
    if backend == "triton":
        return None
    if is_grouped_on_device(device, dtype, *module.get_parameter("down_proj").shape):  # type: ignore[union-attr]
        return None
    return f"the {backend} experts of {path} make the host wait in {dtype} on this GPU, which triton's do not"
