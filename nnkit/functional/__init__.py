"""The eager definition of every op: any device, float64 too, differentiable by torch."""

from nnkit.functional.activation import gelu_fast, scaled_silu_and_mul, silu_and_mul
from nnkit.functional.experts import moe_experts
from nnkit.functional.gate import engram_gate
from nnkit.functional.hash import engram_hash
from nnkit.functional.int4 import int4_gemm, pack_int4, unpack_int4
from nnkit.functional.mhc import (
    mhc_block,
    mhc_coefficients,
    mhc_expand,
    mhc_head,
    mhc_post,
    mhc_pre_apply_mix,
    mhc_sinkhorn,
)
from nnkit.functional.quant import dequantize, quantize, silu_and_mul_quant
from nnkit.functional.routing import moe_topk_gate, normalize_weight, topk_gate
from nnkit.functional.selection import topk
from nnkit.functional.sinkhorn import sinkhorn_finalize, sinkhorn_momentum_update, sinkhorn_step, sinkhorn_update
from nnkit.functional.stack import mhc_multilayer_recompute, mhc_stack

__all__ = [
    "dequantize",
    "engram_gate",
    "engram_hash",
    "gelu_fast",
    "int4_gemm",
    "mhc_block",
    "mhc_coefficients",
    "mhc_expand",
    "mhc_head",
    "mhc_multilayer_recompute",
    "mhc_post",
    "mhc_pre_apply_mix",
    "mhc_sinkhorn",
    "mhc_stack",
    "moe_experts",
    "moe_topk_gate",
    "normalize_weight",
    "pack_int4",
    "quantize",
    "scaled_silu_and_mul",
    "silu_and_mul",
    "silu_and_mul_quant",
    "sinkhorn_finalize",
    "sinkhorn_momentum_update",
    "sinkhorn_step",
    "sinkhorn_update",
    "topk",
    "topk_gate",
    "unpack_int4",
]
