"""Compiles kernels side by side. Alone, Triton would take them in turn, each at its first launch.

When a launch finds that its kernel is not on disk, the calls under way are rehearsed, and other threads compile the
kernels that those are going to need. Every launch still waits for its own kernel, and compiles it if nothing else has.

Rehearsals import parts of torch, and Triton's first stage swaps the process's warning filters. So both run one at a
time, while that launch waits. Only the later stages, which release the GIL, run beside the caller's code.
"""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import SimpleNamespace
from typing import Any

import torch

import triton
from nnkit import _rehearsal
from nnkit._rehearsal import Call, is_rehearsing, rehearse
from nnkit.kernels.triton.tiles import IS_TESTED_VERSION

_pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "nnkit-compile")
# The kernels that rehearsals have named, until a launch takes them. None for one that a launch is compiling.
_kernels: dict[str, Future[Any] | None] = {}
_stubs: dict[str, Future[Any]] = {}


def _finish_jobs() -> None:
    wait([job for job in (*_kernels.values(), *_stubs.values()) if job is not None])


if hasattr(os, "register_at_fork"):
    # A child would keep a compiler's pipe open, and the thread that reads it waiting.
    os.register_at_fork(before=_finish_jobs)


class _Missing(Exception):
    """Ends a rehearsed launch before Triton stores a result for it. It holds the arguments of `triton.compile`."""


def take_over(function: Any) -> None:
    """Triton sets a function's `compile` on meeting each device. In the interpreter, there is none."""
    if (caches := getattr(function, "device_caches", None)) is not None:
        meet_device = caches.default_factory

        def meet() -> Any:
            found = meet_device()
            function.compile = _compile
            return found

        caches.default_factory = meet


@functools.cache
def start_triton() -> None:
    """Before its first kernel, Triton builds its driver's C code and hashes its own library. These can overlap."""
    if IS_TESTED_VERSION and not triton.knobs.runtime.interpret:
        driver = _submit(lambda: triton.runtime.driver.active)
        triton.runtime.cache.triton_key()
        wait([driver])


def note_launch(function: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Stands for a launch in a rehearsal. It starts the kernel's job, and waits for the end of its first stage."""
    try:
        function.run(*arguments, grid=grid, warmup=True, **options)
    except _Missing as missing:
        if (key := _key(*missing.args)) not in _kernels:
            passed = threading.Event()
            job = _kernels[key] = _submit(_compile_then, passed.set, *missing.args)
            job.add_done_callback(lambda _: passed.set())
            passed.wait()


def _submit(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    try:
        return _pool.submit(function, *arguments)
    except RuntimeError as error:
        # Python starts no thread once it is shutting down.
        failed = Future[Any]()
        failed.set_exception(error)
        return failed


def _key(source: Any, settings: dict[str, Any]) -> str:
    return f"{source.hash()} {settings['target']} {settings['options']}"


def _compile(source: Any, **settings: Any) -> Any:
    if not settings["options"]["debug"]:
        # Triton would write a check of each integer operation, only to drop it.
        settings["options"] = settings["options"] | {"sanitize_overflow": False}
    if is_rehearsing():
        raise _Missing(source, settings)
    key = _key(source, settings)
    # Each result goes to one launch, since Triton loads it on one device.
    job, _kernels[key] = _kernels.pop(key, None), None
    with contextlib.ExitStack() as ending:
        ending.callback(_kernels.pop, key, None)
        # A job that failed is done again here, so that its error is raised by its launch.
        if job is not None and job.exception() is None:
            kernel = job.result()
        else:
            kernel = _compile_then(functools.partial(_look_ahead, ending), source, settings)
    if stub := _stubs.get(_stub_key(source)):
        wait([stub])
    return kernel


def _compile_then(after_first_stage: Callable[[], None], source: Any, settings: dict[str, Any]) -> Any:
    """Triton comes to its first stage only for a kernel that is not on disk."""
    make_ir = source.make_ir

    def first_stage(*arguments: Any, **options: Any) -> Any:
        _build_stub(source, settings["target"])
        module = make_ir(*arguments, **options)
        after_first_stage()
        return module

    source.make_ir = first_stage
    try:
        return triton.compile(source, **settings)
    finally:
        del source.make_ir


def _look_ahead(ending: contextlib.ExitStack) -> None:
    def rehearse_all(calls: list[Call], device: int | None) -> None:
        if device is not None:
            torch.cuda.set_device(device)
        for call in calls:
            rehearse(call)

    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    thread = threading.Thread(target=rehearse_all, args=(_rehearsal.take_calls(), device), name="nnkit-rehearse")
    with contextlib.suppress(RuntimeError):
        thread.start()
        ending.callback(thread.join)


def _stub_key(source: Any) -> str:
    return re.sub(r"\*\w+|<.*?>", "*", str(list(source.signature.values())))


def _build_stub(source: Any, target: Any) -> None:
    """Triton 3.6 builds C code to launch each list of parameter types. That takes as long as a small kernel does."""
    if IS_TESTED_VERSION and target.backend == "cuda" and (key := _stub_key(source)) not in _stubs:
        # Of a kernel's metadata, only the number of descriptors that the hardware reads goes into the code.
        unread = ("global_scratch_size", "global_scratch_align", "profile_scratch_size", "profile_scratch_align")
        metadata = SimpleNamespace(**dict.fromkeys((*unread, "launch_cooperative_grid", "launch_pdl")))
        metadata.tensordesc_meta = [{}] * key.count("tensordesc") if target.arch >= 90 else None
        _stubs[key] = _submit(lambda: triton.runtime.driver.active.launcher_cls(source, metadata))
