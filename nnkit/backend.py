"""Which backend runs an op, and why."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

_KERNEL_BACKENDS = ("triton", "tilelang")
_BACKENDS = ("auto", "eager", *_KERNEL_BACKENDS)


def _checked(name: str, source: str) -> str:
    if name not in _BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(_BACKENDS)}, got {name!r}")
    return name


class _Setting:
    # A plain attribute, because torch.compile can guard on one and cannot trace a ContextVar.
    name = _checked(os.environ.get("NNKIT_BACKEND") or "auto", "NNKIT_BACKEND")


_setting = _Setting()


def get_backend() -> str:
    """The current setting: "auto", "eager", "triton" or "tilelang"."""
    return _setting.name


def set_backend(name: str) -> None:
    """Choose the backend for the whole process.

    "auto" takes a kernel that accepts the inputs, else the eager definition. A named kernel
    backend raises where it cannot run.
    """
    _setting.name = _checked(name, "backend")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """`set_backend` for the length of a `with` block. It applies to every thread.

    Checkpointed code runs its forward again during backward, so there the block must cover backward too.
    """
    previous = get_backend()
    set_backend(name)
    try:
        yield
    finally:
        set_backend(previous)


def backend_for(device: torch.device | str) -> str:
    """The backend that ops with kernels take on `device` under the current setting.

    Raises ValueError where a named backend cannot run.
    """
    return _select("its ops", ("triton",), torch.device(device), None)


def _select(op: str, implemented: Sequence[str], device: torch.device, limit: str | None) -> str:
    """The backend that runs `op`. `limit` names a limit of the kernels that the inputs exceed, if any."""
    setting, device_type = _setting.name, device.type
    if setting == "eager" or (setting == "auto" and device_type in ("cpu", "meta")):
        return "eager"

    backend = "triton" if setting == "auto" else setting
    if backend in implemented:
        reason = _device_obstacle(device_type, device.index) or limit
    else:
        reason = f"there is no {backend} kernel"

    if reason is None:
        return backend
    if setting != "auto":
        raise ValueError(f"backend {backend!r} cannot run {op}: {reason}")
    _warn_once(f"nnkit runs {op} on the slower eager backend: {reason}")
    return "eager"


def _untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Make torch.compile call `function` as it traces, and keep the result.

    This is all that `torch.compiler.assume_constant_result` does, but calling that imports the
    compiler, and Triton with it.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_untraced
def _device_obstacle(device_type: str, index: int | None) -> str | None:
    return _triton_obstacle(device_type, index)


@functools.cache
def _triton_obstacle(device_type: str, index: int | None) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device_type == "cpu":
        import triton

        if triton.knobs.runtime.interpret:
            return None
        return "CPU tensors need TRITON_INTERPRET=1, set before Python starts"
    if device_type != "cuda":
        return f"the kernels run on CUDA and ROCm devices, got {device_type}"
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"the kernels need compute capability 8.0 or newer, got {major}.{minor}"
    return None


_warned: set[str] = set()


@_untraced
def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=5)
