"""TileKernels' routing, which has no backward."""

from typing import Any

import torch

from benchmarks.workload import TRAINING, Step, Workload


def runs(workload: Workload) -> bool:
    if workload.mode == TRAINING or workload.dtype != torch.float32:
        return False
    if workload.name != "moe_topk_gate":
        return workload.name in ("topk_gate", "normalize_weight")
    sizes = workload.sizes
    experts, groups = sizes["experts"], sizes.get("num_groups", 1)
    fits_a_warp = experts % 4 == 0 and sizes["top_k"] <= 32 and (groups == 1 or max(groups, experts // groups) <= 32)
    # It always normalises, and for softmax it adds the bias to the logits, not to the scores.
    same_formula = sizes.get("normalize", True) and not (sizes.get("scoring") == "softmax" and sizes.get("biased"))
    return fits_a_warp and same_formula


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    from tile_kernels.moe import normalize_weight, topk_gate

    if workload.name == "topk_gate":
        return Step(lambda: topk_gate(arguments["scores"], arguments["top_k"]))
    if workload.name == "normalize_weight":
        return Step(lambda: normalize_weight(arguments["weights"])[1])
    return _gate(arguments)


def _gate(arguments: dict[str, Any]) -> Step:
    from tile_kernels.moe import top2_sum_gate

    logits = arguments["logits"]
    settings = {
        "bias": arguments.get("bias", logits.new_zeros(logits.shape[-1])),
        "num_topk": arguments["top_k"],
        # Zero for both means no groups.
        "num_topk_groups": arguments.get("top_groups", 0),
        "num_groups": arguments.get("num_groups", 0),
        "use_shared_as_routed": False,
        "num_shared_experts": 0,
        "routed_scaling_factor": float(arguments["route_scale"]),
        # With one rank, its mapping of experts to ranks changes no index.
        "ep_rank": 0,
        "num_ep_ranks": 1,
        "tp_rank": 0,
        "num_tp_ranks": 1,
        "scoring_func": arguments.get("scoring", "sqrtsoftplus"),
        "mask": arguments.get("mask"),
    }
    # It returns the indices first.
    return Step(lambda: top2_sum_gate(logits, **settings)[::-1])
