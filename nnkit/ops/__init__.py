"""Entry points with the signatures of `nnkit.functional`, which run fused kernels where they can."""

# This has no kernel, so its definition runs under every backend setting.
from nnkit.functional import silu_and_mul
from nnkit.ops.experts import moe_experts
from nnkit.ops.gate import engram_gate
from nnkit.ops.hash import engram_hash
from nnkit.ops.mhc.block import mhc_block, mhc_stack
from nnkit.ops.mhc.coefficients import mhc_coefficients, mhc_head, mhc_sinkhorn
from nnkit.ops.mhc.mixing import mhc_expand, mhc_post, mhc_pre_apply_mix
from nnkit.ops.mhc.recompute import mhc_multilayer_recompute
from nnkit.ops.routing import moe_topk_gate, normalize_weight, topk_gate
from nnkit.ops.selection import topk
from nnkit.ops.sinkhorn import sinkhorn_finalize, sinkhorn_momentum_update, sinkhorn_step, sinkhorn_update

__all__ = [
    "engram_gate",
    "engram_hash",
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
    "silu_and_mul",
    "sinkhorn_finalize",
    "sinkhorn_momentum_update",
    "sinkhorn_step",
    "sinkhorn_update",
    "topk",
    "topk_gate",
]
