"""Builds a kernel's AscendC with g++ against the stand-in header beside this file, and runs it on CPU tensors.

That checks indexing, arithmetic, tails, barriers and flags. It does not check that Ascend's compiler accepts the code.
"""

import copy
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from nnkit.kernels.tilelang import launch
from nnkit.kernels.tilelang.plan import DIALECTS

VECTOR_CORES = 3
NUMBERS = {"int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64, "float": ctypes.c_float}


def build(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        # Hidden inline symbols keep each library's coroutines to itself. The fortified longjmp refuses other stacks.
        flags = ["-std=c++20", "-shared", "-fPIC", "-fno-gnu-unique", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
        command = ["g++", *flags, "-I", Path(__file__).parent, "-x", "c++", "-", "-o", library]
        source = re.sub(r"(\(__ubuf__ \w+ \*\))0;", r"\1stand_in::buffer;", source)
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        return ctypes.CDLL(str(library))


class Emulated:
    """Takes the place of the kernel that TileLang would compile for an NPU."""

    def __init__(self, variant):
        self.variant = variant
        self.plan, function = variant.program(DIALECTS["npu"])
        self._build(launch.lower_for_ascend(variant, self.plan, function))

    def rebuilt_from(self, source):
        other = copy.copy(self)
        other._build(source)
        return other

    def _build(self, source):
        self.source, self.library = source, build(source)
        self.library.finish_core.restype = ctypes.c_char_p
        name, parameters = re.search(r'extern "C" __global__ __vector__ void (\w+)\((.*?)\) \{', self.source).groups()
        self.kernel = getattr(self.library, name)
        self.parameters = [parameter.split()[-2:] for parameter in parameters.split(", ")]

    def __call__(self, programs, *values):
        known = {"programs": programs}
        for (name, slot), value in zip(self.variant.slots, values, strict=True):
            known[name] = value
            if isinstance(value, torch.Tensor):
                known[f"{name}_count" if slot.role in ("whole", "sums") else "rows"] = len(value)
        arguments = [
            ctypes.c_void_p(known[name].data_ptr()) if kind.endswith("*") else NUMBERS[kind](known[name])
            for kind, name in self.parameters
        ]
        assert programs <= VECTOR_CORES
        for core in range(programs):
            self.library.start_core(ctypes.c_int64(core))
            self.kernel(*arguments)
            fault = self.library.finish_core()
            assert fault is None, fault


# The tests share their builds, which take seconds each.
built = functools.cache(Emulated)


def emulate(monkeypatch, kernel_for):
    """Make the tilelang backend run `kernel_for(variant)` on CPU tensors of any dtype."""

    def compiled(variant, device):
        kernel = kernel_for(variant)
        return kernel.plan, kernel

    monkeypatch.setattr(launch, "_compiled", compiled)
    monkeypatch.setattr(launch, "_cores", lambda device: VECTOR_CORES)
    monkeypatch.setattr("nnkit.backend._CPU_LACKS", ())
