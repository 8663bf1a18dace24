"""The experts in plain torch around `grouped_mm`: sort, gather, two products with SwiGLU between, gather back, sum."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.workload import TRAINING, Step, Workload


def runs(workload: Workload) -> bool:
    return workload.name == "moe_experts" and workload.dtype == torch.bfloat16


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    leaves = [arguments[name] for name in ("x", "gate_up_proj", "down_proj", "weights")]
    return Step(lambda: experts(**arguments), leaves if workload.mode == TRAINING else ())


def experts(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, indices: Tensor, weights: Tensor, limit: float | None
) -> Tensor:
    """`moe_experts` for x [T, d], where no index is skipped. It never waits for the device."""
    tokens, top_k = indices.shape
    chosen, order = indices.flatten().int().sort()
    every_expert = torch.arange(len(down_proj), device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(chosen, every_expert, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

    gate, up = F.grouped_mm(x[order // top_k], gate_up_proj.mT, offs=ends).chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    rows = F.grouped_mm(F.silu(gate) * up, down_proj.mT, offs=ends)
    return (rows[places].view(tokens, top_k, -1) * weights.to(x.dtype).unsqueeze(-1)).sum(1)
