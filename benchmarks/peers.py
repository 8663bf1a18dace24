"""Other libraries' ways to run a case. Each converts the arguments to its own layout before anything is timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import sonic_moe
from benchmarks.workload import TRAINING, Step, Workload

Arguments = dict[str, Any]
# Makes a step from a case's arguments, and from whether it runs backward too.
Adapter = Callable[[Arguments, bool], Step]


def _transformer_engine_block(arguments: Arguments, training: bool) -> Step:
    from transformer_engine.pytorch.triton.mhc import mhc_fused_expand_combine, mhc_generate_mix_and_aggregate

    # Streams are its last axis: x is [sequence, batch, width, streams].
    tokens, streams, width = arguments["x"].shape
    x = arguments["x"].mT.contiguous().view(tokens, 1, width, streams)
    phi = arguments["fn"].unflatten(1, (streams, width)).mT.flatten(1).contiguous()
    alpha, beta = arguments["scale"], arguments["base"].unsqueeze(0)
    # Its fastest setting: a norm weight selects the fused weight gradient, and no buffer accumulates x's gradient.
    ones = torch.ones_like(phi[0])

    def block() -> Tensor:
        mixed, post, comb = mhc_generate_mix_and_aggregate(x, phi, alpha, beta, norm_weight=ones, use_split_k=True)
        return mhc_fused_expand_combine(mixed, None, post, x, comb, streams)

    return Step(block, [x, phi, alpha, beta] if training else ())


def _grouped_mm(arguments: Arguments, training: bool) -> Step:
    leaves = [arguments[name] for name in ("x", "gate_up_proj", "down_proj", "weights")]
    return Step(lambda: _grouped_experts(**arguments), leaves if training else ())


def _grouped_experts(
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


def _tile_hash(arguments: Arguments, training: bool) -> Step:
    from tile_kernels.engram import engram_hash

    return Step(lambda: engram_hash(**arguments))


def _tile_swiglu(arguments: Arguments, training: bool) -> Step:
    from tile_kernels.quant import swiglu_forward_and_per_token_cast

    # Its defaults are nnkit's scales: float32, row-major and not rounded. It would clamp to a limit of 0.
    x, limit = arguments["x"], arguments.get("limit") or None
    return Step(lambda: swiglu_forward_and_per_token_cast(x, "e4m3", 128, swiglu_clamp_value=limit, sf_clamp_min=1e-10))


def _tile_gate(arguments: Arguments, training: bool) -> Step:
    from tile_kernels.modeling.engram.engram_gate import engram_gate

    x, kv, hidden, embed = (arguments[name] for name in ("x", "kv", "weight_hidden", "weight_embed"))
    width = x.shape[-1]
    keys, value = kv[:, :-width].contiguous().view(x.shape), kv[:, -width:].contiguous()
    for weight in (hidden, embed):
        # It accumulates into this buffer if there is one, which spares it a fill and a cast.
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    tensors = (x, keys, value, hidden, embed)
    return Step(lambda: engram_gate(*tensors, 1e-6, 1e-20), tensors if training else ())


def _tile_block(arguments: Arguments, training: bool) -> Step:
    from tile_kernels.modeling.mhc.functional import mhc_post, mhc_pre

    # mhc_post wants exactly two leading dimensions.
    x = arguments["x"].unsqueeze(0)
    fn, scale, base, iters = (arguments[name] for name in ("fn", "scale", "base", "sinkhorn_iters"))

    def block() -> Tensor:
        # Without gradients this is its fused path.
        mixed, (post, comb) = mhc_pre(x, fn, scale, base, post_mult_value=2.0, sinkhorn_repeat=iters)
        return mhc_post(mixed, x, post, comb)

    return Step(block)


def _tile_topk(arguments: Arguments, training: bool) -> Step:
    from tile_kernels.moe import topk_gate

    return Step(lambda: topk_gate(arguments["scores"], arguments["top_k"]))


def _tile_normalize(arguments: Arguments, training: bool) -> Step:
    from tile_kernels.moe import normalize_weight

    return Step(lambda: normalize_weight(arguments["weights"])[1])


def _tile_router(arguments: Arguments, training: bool) -> Step:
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


def _has_four_streams(workload: Workload) -> bool:
    return workload.sizes["streams"] == 4 and workload.dtype == torch.bfloat16


def _is_float32_forward(workload: Workload) -> bool:
    return workload.mode != TRAINING and workload.dtype == torch.float32


def _fits_sonic_moe(workload: Workload) -> bool:
    # It is a training library, and does not clamp.
    return workload.mode == TRAINING and workload.dtype == torch.bfloat16 and not workload.sizes.get("limit")


def _fits_tile_swiglu(workload: Workload) -> bool:
    sizes = workload.sizes
    return (sizes["fmt"], sizes["group_size"]) == ("fp8", 128) and sizes["width"] % 128 == 0


def _fits_tile_router(workload: Workload) -> bool:
    sizes = workload.sizes
    experts, groups = sizes["experts"], sizes.get("num_groups", 1)
    fits_a_warp = experts % 4 == 0 and sizes["top_k"] <= 32 and (groups == 1 or max(groups, experts // groups) <= 32)
    # It always normalises, and for softmax it adds the bias to the logits, not to the scores.
    same_formula = sizes.get("normalize", True) and not (sizes.get("scoring") == "softmax" and sizes.get("biased"))
    return _is_float32_forward(workload) and fits_a_warp and same_formula


# The op, the contender, its adapter, and the workloads that it takes.
PEERS: list[tuple[str, str, Adapter, Callable[[Workload], bool]]] = [
    # It tunes anew for every token count, and it is a training library.
    (
        "mhc_block",
        "transformer_engine",
        _transformer_engine_block,
        lambda workload: workload.sizes["streams"] == 4 and not workload.details.get("decoding"),
    ),
    ("mhc_block", "tile_kernels", _tile_block, lambda each: _has_four_streams(each) and each.mode != TRAINING),
    ("engram_hash", "tile_kernels", _tile_hash, lambda workload: True),
    ("engram_gate", "tile_kernels", _tile_gate, _has_four_streams),
    ("silu_and_mul_quant", "tile_kernels", _tile_swiglu, _fits_tile_swiglu),
    ("topk_gate", "tile_kernels", _tile_topk, _is_float32_forward),
    ("normalize_weight", "tile_kernels", _tile_normalize, _is_float32_forward),
    ("moe_topk_gate", "tile_kernels", _tile_router, _fits_tile_router),
    ("moe_experts", "sonic_moe", sonic_moe.step, _fits_sonic_moe),
    ("moe_experts", "grouped_mm", _grouped_mm, lambda workload: workload.dtype == torch.bfloat16),
]
