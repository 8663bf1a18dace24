"""Which backend runs an op, and why."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nnkit._rehearsal import is_rehearsing
from nnkit._requirements import why_not_tilelang, why_not_triton
from nnkit._torch import constant_to_compile, in_forward_mode, is_transformed

KERNEL_BACKENDS = ("triton", "tilelang")
BACKENDS = ("auto", "eager", *KERNEL_BACKENDS)
# The kernel backends of each op that has any.
IMPLEMENTED: dict[str, tuple[str, ...]] = {}
# The kernel backends on which an op runs its definition by design. That is no fallback, so it is not warned of.
BY_DEFINITION: dict[str, tuple[str, ...]] = {}
# What TileLang's kernels decline on a CPU. Its C has no bfloat16.
_CPU_LACKS = (torch.bfloat16, torch.float16)
_NOT_OPTED_IN = "its kernels have never run on an NPU. Try `python -m nnkit check`, then set NNKIT_NPU_KERNELS=1"


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(BACKENDS)}, got {name!r}")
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


setting = _Setting()


def get_backend() -> str:
    """The current setting: "auto", "eager", "triton" or "tilelang"."""
    return setting.name


def set_backend(name: str) -> None:
    """Choose the backend for the whole process.

    "auto" takes a kernel that accepts the inputs, else the eager definition. A named kernel
    backend raises where it cannot run.
    """
    setting.name = _checked(name, "backend")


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
    return _choose("its ops", KERNEL_BACKENDS, torch.device(device), None)


def select(op: str, tensors: Sequence[Tensor], limit: str | None = None) -> str:
    """The backend for one call of `op`, on the device of the first of its `tensors`.

    `limit` is the reason, if there is one, why the kernels decline this call.
    """
    device, dtypes = tensors[0].device, [tensor.dtype for tensor in tensors]
    if device.type == "meta" and is_rehearsing():
        return "triton" if limit is None and torch.float64 not in dtypes else "eager"
    if in_forward_mode():
        limit = "the kernels have no forward-mode derivative"
    elif is_transformed():
        limit = "the kernels do not run under torch.func or torch.jit.trace"
    elif torch.float64 in dtypes:
        limit = "the kernels take bfloat16, float16 and float32, got float64"
    elif device.type == "cpu" and candidate(device.type) == "tilelang" and any(dtype in _CPU_LACKS for dtype in dtypes):
        limit = limit or "on a CPU the kernels take float32, got 16-bit floats"
    if candidate(device.type) in BY_DEFINITION[op]:
        # The backend must be usable, but its kernels' limits play no part.
        _choose(op, BY_DEFINITION[op], device, None)
        return "eager"
    return _choose(op, IMPLEMENTED[op], device, limit)


def candidate(device_type: str) -> str:
    """The backend that the setting tries first on a device."""
    if setting.name != "auto":
        return setting.name
    return "eager" if device_type in ("cpu", "meta") else "tilelang" if device_type == "npu" else "triton"


def why_not(backend: str, implemented: Sequence[str], device: torch.device, limit: str | None) -> str | None:
    """Why a kernel backend will not run an op, or None."""
    if backend == "tilelang" and setting.name == "auto" and not setting.npu_kernels:
        return _NOT_OPTED_IN
    if backend not in implemented:
        return f"there is no {backend} kernel"
    return why_not_on(backend, device.type, device.index) or limit


def _choose(op: str, implemented: Sequence[str], device: torch.device, limit: str | None) -> str:
    backend = candidate(device.type)
    reason = None if backend == "eager" else why_not(backend, implemented, device, limit)
    if reason is None:
        return backend
    if setting.name != "auto":
        raise ValueError(f"backend {backend!r} cannot run {op}: {reason}")
    _warn_once(f"nnkit runs {'every op' if reason == _NOT_OPTED_IN else op} on the slower eager backend: {reason}")
    return "eager"


@constant_to_compile
def why_not_on(backend: str, device_type: str, index: int | None) -> str | None:
    return (why_not_triton if backend == "triton" else why_not_tilelang)(device_type, index)


_warned: set[str] = set()


@constant_to_compile
def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=6)
