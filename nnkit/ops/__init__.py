"""Entry points with the signatures of `nnkit.functional`, which run fused kernels where they can."""

# These have no kernel, so their definitions run under every backend setting.
from nnkit.functional import pack_int4, unpack_int4
from nnkit.ops.activation import gelu_fast, scaled_silu_and_mul, silu_and_mul
from nnkit.ops.experts import moe_experts
from nnkit.ops.gate import engram_gate
from nnkit.ops.hash import engram_hash
from nnkit.ops.int4 import int4_gemm
from nnkit.ops.mhc.block import mhc_block, mhc_stack
from nnkit.ops.mhc.coefficients import mhc_coefficients, mhc_head, mhc_sinkhorn
from nnkit.ops.mhc.mixing import mhc_expand, mhc_post, mhc_pre_apply_mix
from nnkit.ops.mhc.recompute import mhc_multilayer_recompute
from nnkit.ops.quant import dequantize, quantize, silu_and_mul_quant
from nnkit.ops.routing import moe_topk_gate, normalize_weight, topk_gate
from nnkit.ops.selection import topk
from nnkit.ops.sinkhorn import sinkhorn_finalize, sinkhorn_momentum_update, sinkhorn_step
from nnkit.ops.sinkhorn_dense import sinkhorn_update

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
