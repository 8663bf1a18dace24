"""Who is measured, and how each one compiles.

Compiling shares the device with other processes, where a trial's time means nothing. So autotuners choose no
configuration then. The choice is left to the first timed job, which has the device to itself.
"""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

from benchmarks import sonic_moe


@contextlib.contextmanager
def _untuned_triton() -> Iterator[None]:
    """Also compiles a kernel's configurations in parallel, where Triton would take them in turn."""
    import triton

    run = triton.runtime.Autotuner.run

    def launch_once(launch: Any, quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return [1.0] * len(quantiles)

    def compile_and_run(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        # A configuration that cannot compile fails again in `run`, where the autotuner passes over it.
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            self.warmup(*args, **kwargs)
        with mock.patch.dict(vars(self), do_bench=launch_once, cache={}, cache_results=False):
            return run(self, *args, warmup=warmup, **kwargs)

    with mock.patch.object(triton.runtime.Autotuner, "run", compile_and_run):
        yield


@contextlib.contextmanager
def _untuned_inductor() -> Iterator[None]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def run_first(self: Any, *args: Any, stream: Any, **kwargs: Any) -> Any:
        if not self.launchers:
            self.precompile()
        return self.launchers[0](*args, **kwargs, stream=stream)

    with mock.patch.object(CachingAutotuner, "run", run_first):
        yield


@dataclass(frozen=True)
class Contender:
    title: str
    # A named backend raises where it declines, so a fallback cannot pass for a kernel.
    backend: str = "eager"
    # The context in which it compiles while others use the device. None if it compiles nothing.
    compiling: Callable[[], contextlib.AbstractContextManager[Any]] | None = contextlib.nullcontext
    # Its workloads are spread over at most this many processes.
    processes: int = 1
    package: str = "torch"
    needs_gpu: bool = False

    def available(self, device: str) -> bool:
        return importlib.util.find_spec(self.package) is not None and (device == "cuda" or not self.needs_gpu)


CONTENDERS = {
    "nnkit": Contender("nnkit", "triton", processes=8),
    "nnkit_compile": Contender("nnkit, compiled", "triton", _untuned_inductor),
    "nnkit_recompute": Contender("nnkit, recompute", "triton"),
    "nnkit_no_muon": Contender("nnkit, no Muon", "triton"),
    "nnkit_plain": Contender("no Gluon", "triton", needs_gpu=True),
    "cudnn": Contender("cuDNN", package="cudnn", needs_gpu=True),
    "cudnn_deterministic": Contender("cuDNN, deterministic", package="cudnn", needs_gpu=True),
    "nemo": Contender("NeMo", package="nemo_automodel", needs_gpu=True),
    "tilelang": Contender("TileLang", "tilelang", processes=8, package="tilelang", needs_gpu=True),
    "transformer_engine": Contender(
        "TransformerEngine", compiling=_untuned_triton, package="transformer_engine", needs_gpu=True
    ),
    "tile_kernels": Contender("TileKernels", processes=4, package="tile_kernels", needs_gpu=True),
    "sonic_moe": Contender("SonicMoE", compiling=sonic_moe.compiling, package="sonicmoe", needs_gpu=True),
    "grouped_mm": Contender("grouped_mm", compiling=None, needs_gpu=True),
    "flashinfer": Contender("FlashInfer", package="flashinfer", needs_gpu=True),
    "gram_newton_schulz": Contender("gram-newton-schulz", processes=2, package="gram_newton_schulz", needs_gpu=True),
    "gram_uncompiled": Contender("the same, uncompiled", package="gram_newton_schulz", needs_gpu=True),
    "torch_muon": Contender("torch.optim.Muon", compiling=None),
    # These two compile nothing, but their first calls load code, which is better done while nnkit compiles.
    "torch_topk": Contender("torch.topk"),
    "transformers": Contender("transformers", package="transformers"),
    "int_mm": Contender("torch._int_mm", compiling=None),
    "linear": Contender("16-bit", compiling=None),
    "compile": Contender("torch.compile", compiling=_untuned_inductor, processes=8),
    "compile_layers": Contender("torch.compile by layer", compiling=_untuned_inductor),
    "eager": Contender("eager", compiling=None),
}
