"""What keeps a kernel backend from running on a device. Each function gives the reason, or None."""

import functools
import importlib
import importlib.metadata
import importlib.util
import re
import shutil

import torch

_TILELANG_VERSION = "0.1.16"
# The compiler for each type of device: its name, and TileLang's own way of finding it.
_TILELANG_COMPILERS = {
    "npu": ("CANN's bisheng", "bisheng", "find_bisheng_path"),
    "cuda": ("the CUDA toolkit's nvcc", "nvcc", "get_nvcc_compiler"),
    "cpu": ("a C++ compiler", "cc", "get_cplus_compiler"),
}


@functools.cache
def why_not_triton(device_type: str, index: int | None) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device_type == "cpu":
        import triton

        if triton.knobs.runtime.interpret:
            return None
        return "CPU tensors need TRITON_INTERPRET=1, set before Python starts"
    if device_type != "cuda":
        return f"the kernels run on CUDA and ROCm devices, got {device_type}"
    return _old_gpu(index)


@functools.cache
def why_not_tilelang(device_type: str, index: int | None) -> str | None:
    try:
        version = importlib.metadata.version("tilelang")
    except importlib.metadata.PackageNotFoundError:
        return "TileLang is not installed; nnkit's `tilelang` extra brings it"
    if version.partition("+")[0] != _TILELANG_VERSION:
        return f"the kernels are written for TileLang {_TILELANG_VERSION}, got {version}"
    if device_type not in _TILELANG_COMPILERS:
        return f"the kernels run on Ascend, CUDA and CPU devices, got {device_type}"
    if device_type == "cuda" and torch.version.hip:
        return "the kernels do not run on ROCm"
    too_old = _old_gpu(index) if device_type == "cuda" else _old_npu(index) if device_type == "npu" else None
    return too_old or _missing_compiler(device_type)


def _old_gpu(index: int | None) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    return f"the kernels need compute capability 8.0 or newer, got {major}.{minor}" if major < 8 else None


def _old_npu(index: int | None) -> str | None:
    # The 950 has also been called 910_95. A name that is not known to be older gets its chance.
    name = torch.get_device_module("npu").get_device_properties(index).name
    is_older = re.match(r"Ascend(310|910(?!_95))", name)
    return f"the kernels need the SIMT unit of an Ascend 950, got {name}" if is_older else None


def _missing_compiler(device_type: str) -> str | None:
    compiler, module, function = _TILELANG_COMPILERS[device_type]
    find = getattr(importlib.import_module(f"tilelang.contrib.{module}"), function)
    try:
        path = find()
    except RuntimeError:
        path = None
    return None if path and shutil.which(path) else f"TileLang needs {compiler}, and finds none"
