"""Who is measured, and how each one runs a workload."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import nnkit
from benchmarks import untuned
from benchmarks.peers import grouped_mm, int_mm, linear, tile_kernels, torch_topk, transformer_engine, warpers
from benchmarks.workload import TRAINING, Step, Workload
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import leaves


@dataclass(frozen=True)
class Contender:
    runs: Callable[[Workload], bool]
    step: Callable[[Workload, torch.device], Step]
    # The context in which it compiles while others use the device. None if it compiles nothing.
    compiling: Callable[[], contextlib.AbstractContextManager[Any]] | None = contextlib.nullcontext
    # Its workloads are spread over at most this many processes.
    processes: int = 1
    # The same for a grid, whose peers compile nothing and so leave more cores free.
    grid_processes: int = 1
    # Workloads with the same value use the same kernels, so they go to the same process.
    kernels_of: Callable[[Workload], object] = lambda workload: workload.key
    # A peer's package.
    package: str | None = None
    needs_gpu: bool = False

    def available(self, device: str) -> bool:
        installed = self.package is None or importlib.util.find_spec(self.package) is not None
        return installed and (device == "cuda" or not self.needs_gpu)


def _arguments(workload: Workload, device: torch.device) -> dict[str, Any]:
    if workload.grid:
        return workload.grid.inputs(workload, device)
    return CASES[workload.name].inputs(Maker((workload.tokens,), workload.dtype, device), **workload.sizes)


def _case_step(function: Callable[..., Any], workload: Workload, device: torch.device) -> Step:
    arguments = _arguments(workload, device)
    tracked = leaves(CASES[workload.name], arguments) if workload.mode == TRAINING else ()
    return Step(lambda: function(**arguments), tracked)


def _nnkit(workload: Workload, device: torch.device, backend: str = "triton") -> Step:
    # A named backend raises where it declines, so a fallback cannot pass for a kernel.
    nnkit.set_backend(backend)
    if workload.build:
        return workload.build(workload, device)
    return _case_step(CASES[workload.name].op, workload, device)


@functools.cache
def _compiled(definition: Callable[..., Any]) -> Callable[..., Any]:
    # Every shape and mode is a recompilation of the same code.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(definition, fullgraph=True, dynamic=False)


def _definition(workload: Workload, device: torch.device, compiled: bool = False) -> Step:
    if workload.build:
        nnkit.set_backend("eager")
        return workload.build(workload, device)
    case = CASES[workload.name]
    # Where the kernels may round to TF32, so may torch.
    torch.set_float32_matmul_precision("high" if case.tf32 and workload.dtype != torch.float32 else "highest")
    return _case_step(_compiled(case.definition) if compiled else case.definition, workload, device)


def _peer(adapter: Any, package: str, needs_gpu: bool = True, **settings: Any) -> Contender:
    def step(workload: Workload, device: torch.device) -> Step:
        return adapter.step(workload, _arguments(workload, device))

    return Contender(adapter.runs, step, kernels_of=_op_and_sizes, package=package, needs_gpu=needs_gpu, **settings)


def _op_and_sizes(workload: Workload) -> object:
    if workload.grid:
        return workload.grid.kernels
    return "modules" if workload.build else workload.name, str(workload.sizes)


CONTENDERS = {
    "nnkit": Contender(lambda workload: True, _nnkit, processes=4, grid_processes=8, kernels_of=_op_and_sizes),
    "tilelang": Contender(
        lambda workload: workload.details.get("tilelang", False),
        functools.partial(_nnkit, backend="tilelang"),
        processes=8,
        kernels_of=_op_and_sizes,
        package="tilelang",
        needs_gpu=True,
    ),
    "transformer_engine": _peer(transformer_engine, "transformer_engine", compiling=untuned.triton_autotuners),
    "tile_kernels": _peer(tile_kernels, "tile_kernels", processes=4),
    "grouped_mm": _peer(grouped_mm, "torch", compiling=None),
    # These two compile nothing, but their first calls load code, which is better done while nnkit compiles.
    "torch_topk": _peer(torch_topk, "torch", needs_gpu=False),
    "transformers": _peer(warpers, "transformers", needs_gpu=False),
    "int_mm": _peer(int_mm, "torch", needs_gpu=False, compiling=None),
    "linear": _peer(linear, "torch", needs_gpu=False, compiling=None),
    "compile": Contender(
        # The experts' definition is custom ops, which leave a compiler little to do.
        lambda workload: not (workload.build or workload.decoding or workload.name == "moe_experts"),
        functools.partial(_definition, compiled=True),
        compiling=untuned.inductor_autotuners,
        processes=8,
    ),
    "eager": Contender(lambda workload: not workload.build or workload.builds_eager, _definition, compiling=None),
}
