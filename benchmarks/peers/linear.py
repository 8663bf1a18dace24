"""torch's 16-bit products: int4_gemm's values in float16, and the layer that an Int4Linear is made from."""

from typing import Any

from torch.nn import functional as F

import nnkit
from benchmarks.workload import Step, Workload, layer_step


def runs(workload: Workload) -> bool:
    return workload.name in ("int4_gemm", "int4_linear")


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    if workload.name == "int4_linear":
        return layer_step(arguments["linear"], arguments["x"])
    a, b = (nnkit.functional.unpack_int4(arguments[name]).half() for name in ("a_packed", "b_packed"))
    return Step(lambda: F.linear(a, b))
