"""Which backend runs an op, and why."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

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
    """`set_backend` for the length of a `with` block. It applies to every thread."""
    previous = get_backend()
    set_backend(name)
    try:
        yield
    finally:
        set_backend(previous)


def _select(op: str, implemented: Sequence[str], tensors: Sequence[Tensor], limit: str | None) -> str:
    """The backend that runs `op` on `tensors`. `limit` names a kernel limit that they exceed, if any."""
    setting, device = _setting.name, tensors[0].device
    if setting == "eager" or (setting == "auto" and device.type in ("cpu", "meta")):
        return "eager"

    backend = "triton" if setting == "auto" else setting
    if backend not in implemented:
        reason: str | None = f"it has no {backend} kernel"
    elif any(tensor.dtype == torch.float64 for tensor in tensors):
        reason = "the kernels take bfloat16, float16 and float32, got float64"
    else:
        reason = _device_obstacle(device.type, device.index) or limit

    if reason is None:
        return backend
    if setting != "auto":
        raise ValueError(f"the {backend} backend cannot run {op}: {reason}")
    _warn_once(f"nnkit runs {op} on the slower eager backend: {reason}")
    return "eager"


@torch.compiler.assume_constant_result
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


# The decorator makes torch.compile call this while it traces, as it cannot put a warning in a graph.
@torch.compiler.assume_constant_result
def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=5)
