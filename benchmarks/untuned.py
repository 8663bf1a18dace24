"""Contexts in which autotuned kernels compile and run, but choose no configuration.

Compiling shares the device with other processes, where a trial's time means nothing. The choice is left to the
first call outside the context, which has the device to itself.
"""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock


@contextlib.contextmanager
def triton_autotuners() -> Iterator[None]:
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
def inductor_autotuners() -> Iterator[None]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def run_first(self: Any, *args: Any, stream: Any, **kwargs: Any) -> Any:
        if not self.launchers:
            self.precompile()
        return self.launchers[0](*args, **kwargs, stream=stream)

    with mock.patch.object(CachingAutotuner, "run", run_first):
        yield
