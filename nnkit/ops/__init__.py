"""Entry points with the signatures of `nnkit.functional`, which run fused kernels where they can."""

from nnkit.functional.gate import engram_gate
from nnkit.functional.mhc import (
    mhc_block,
    mhc_coefficients,
    mhc_expand,
    mhc_head,
    mhc_post,
    mhc_pre_apply_mix,
    mhc_sinkhorn,
)
from nnkit.functional.sinkhorn import sinkhorn_finalize, sinkhorn_momentum_update, sinkhorn_step, sinkhorn_update

__all__ = [
    "engram_gate",
    "mhc_block",
    "mhc_coefficients",
    "mhc_expand",
    "mhc_head",
    "mhc_post",
    "mhc_pre_apply_mix",
    "mhc_sinkhorn",
    "sinkhorn_finalize",
    "sinkhorn_momentum_update",
    "sinkhorn_step",
    "sinkhorn_update",
]
