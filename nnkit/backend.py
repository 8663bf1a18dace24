"""Which backend runs an op, and why."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import torch

from nnkit._obstacles import tilelang_obstacle, triton_obstacle

P = ParamSpec("P")
R = TypeVar("R")

_KERNEL_BACKENDS = ("triton", "tilelang")
_BACKENDS = ("auto", "eager", *_KERNEL_BACKENDS)
_NOT_OPTED_IN = "its kernels have never run on an NPU. Try `python -m nnkit check`, then set NNKIT_NPU_KERNELS=1"


def _checked(name: str, source: str) -> str:
    if name not in _BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(_BACKENDS)}, got {name!r}")
    return name


def _switched_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{variable}: expected 0 or 1, got {value!r}")
    return value == "1"


class _Setting:
    # A plain attribute, because torch.compile can guard on one and cannot trace a ContextVar.
    name = _checked(os.environ.get("NNKIT_BACKEND") or "auto", "NNKIT_BACKEND")
    # The TileLang kernels have never run on an NPU, so `auto` takes them only when asked.
    npu_kernels = _switched_on("NNKIT_NPU_KERNELS")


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
    return _select("its ops", _KERNEL_BACKENDS, torch.device(device), None)


def _candidate(device_type: str) -> str:
    """The backend that the setting tries first on a device."""
    if _setting.name != "auto":
        return _setting.name
    return "eager" if device_type in ("cpu", "meta") else "tilelang" if device_type == "npu" else "triton"


def _obstacle(backend: str, implemented: Sequence[str], device: torch.device, limit: str | None) -> str | None:
    """Why a kernel backend will not run an op, or None."""
    if backend == "tilelang" and _setting.name == "auto" and not _setting.npu_kernels:
        return _NOT_OPTED_IN
    if backend not in implemented:
        return f"there is no {backend} kernel"
    return _device_obstacle(backend, device.type, device.index) or limit


def _select(op: str, implemented: Sequence[str], device: torch.device, limit: str | None) -> str:
    """The backend that runs `op`. `limit` names a limit of the kernels that the inputs exceed, if any."""
    backend = _candidate(device.type)
    reason = None if backend == "eager" else _obstacle(backend, implemented, device, limit)
    if reason is None:
        return backend
    if _setting.name != "auto":
        raise ValueError(f"backend {backend!r} cannot run {op}: {reason}")
    _warn_once(f"nnkit runs {'every op' if reason == _NOT_OPTED_IN else op} on the slower eager backend: {reason}")
    return "eager"


def _untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Make torch.compile call `function` as it traces, and keep the result.

    This is all that `torch.compiler.assume_constant_result` does, but calling that imports the
    compiler, and Triton with it.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_untraced
def _device_obstacle(backend: str, device_type: str, index: int | None) -> str | None:
    return (triton_obstacle if backend == "triton" else tilelang_obstacle)(device_type, index)


_warned: set[str] = set()


@_untraced
def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=5)
