"""`torch._int_mm` on the same values as int8, with B column-major, which is its fast layout."""

from typing import Any

import torch

import nnkit
from benchmarks.workload import Step, Workload


def runs(workload: Workload) -> bool:
    # Its limits on a GPU.
    return workload.name == "int4_gemm" and workload.tokens > 16 and workload.sizes["n"] % 8 == 0


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    a, b = (nnkit.functional.unpack_int4(arguments[name]) for name in ("a_packed", "b_packed"))
    return Step(lambda: torch._int_mm(a, b.T))
