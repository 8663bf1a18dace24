"""`torch.topk`, which always returns values and int64 indices, and refuses rows shorter than k."""

from typing import Any

import torch

from benchmarks.workload import Step, Workload


def runs(workload: Workload) -> bool:
    selects = workload.grid is not None and workload.name.startswith("topk")
    return selects and workload.sizes["length"] >= workload.sizes["k"]


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    scores, k, ordered = arguments["scores"], workload.sizes["k"], workload.details["sorted"]
    return Step(lambda: torch.topk(scores, k, sorted=ordered))
