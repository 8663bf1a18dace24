"""TileKernels' Engram hash and gate, its fused mHC forward, and its SwiGLU with FP8."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import tile_kernels_routing
from benchmarks.workload import TRAINING, Step, Workload


def runs(workload: Workload) -> bool:
    if workload.name == "engram_hash" or tile_kernels_routing.runs(workload):
        return True
    if workload.name == "silu_and_mul_quant":
        sizes = workload.sizes
        # It has no other group size or format.
        return (sizes["fmt"], sizes["group_size"]) == ("fp8", 128) and sizes["width"] % 128 == 0
    supported = workload.name == "engram_gate" or (workload.name == "mhc_block" and workload.mode != TRAINING)
    return supported and workload.dtype == torch.bfloat16 and workload.sizes["streams"] == 4


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    if tile_kernels_routing.runs(workload):
        return tile_kernels_routing.step(workload, arguments)
    if workload.name == "engram_hash":
        return _hash(arguments)
    if workload.name == "silu_and_mul_quant":
        return _swiglu(arguments)
    return _gate(arguments, workload.mode == TRAINING) if workload.name == "engram_gate" else _block(arguments)


def _hash(arguments: dict[str, Any]) -> Step:
    from tile_kernels.engram import engram_hash

    return Step(lambda: engram_hash(**arguments))


def _swiglu(arguments: dict[str, Any]) -> Step:
    from tile_kernels.quant import swiglu_forward_and_per_token_cast

    # Its defaults are nnkit's scales: float32, row-major and not rounded. It would clamp to a limit of 0.
    x, limit = arguments["x"], arguments.get("limit") or None
    return Step(lambda: swiglu_forward_and_per_token_cast(x, "e4m3", 128, swiglu_clamp_value=limit, sf_clamp_min=1e-10))


def _gate(arguments: dict[str, Any], training: bool) -> Step:
    from tile_kernels.modeling.engram.engram_gate import engram_gate

    x, kv, hidden, embed = (arguments[name] for name in ("x", "kv", "weight_hidden", "weight_embed"))
    width = x.shape[-1]
    keys, value = kv[:, :-width].contiguous().view(x.shape), kv[:, -width:].contiguous()
    for weight in (hidden, embed):
        # It accumulates into this buffer if there is one, which spares it a fill and a cast.
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    tensors = (x, keys, value, hidden, embed)
    return Step(lambda: engram_gate(*tensors, 1e-6, 1e-20), tensors if training else ())


def _block(arguments: dict[str, Any]) -> Step:
    from tile_kernels.modeling.mhc.functional import mhc_post, mhc_pre

    # mhc_post wants exactly two leading dimensions.
    x = arguments["x"].unsqueeze(0)
    fn, scale, base, iters = (arguments[name] for name in ("fn", "scale", "base", "sinkhorn_iters"))

    def block() -> Tensor:
        # Without gradients this is its fused path.
        mixed, (post, comb) = mhc_pre(x, fn, scale, base, post_mult_value=2.0, sinkhorn_repeat=iters)
        return mhc_post(mixed, x, post, comb)

    return Step(block)
