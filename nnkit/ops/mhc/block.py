"""mhc_block, a stack of one block."""

from typing import Any

from torch import Tensor

from nnkit.functional.mhc import block as eager
from nnkit.ops._entry import op
from nnkit.ops.mhc.fused import run_fused
from nnkit.ops.mhc.stack import limit


@op(eager.mhc_block, eager.check_mhc_block, limit=limit)
def mhc_block(backend: str, x: Tensor, *rest: Any) -> Any:
    fn, scale, base, sublayer, iters, eps, norm_eps = rest
    x, _, (extra,) = run_fused(
        backend, x.contiguous(), [(fn, scale, base, sublayer)], (iters, eps, norm_eps), None, None
    )
    return x if extra is None else (x, *extra)
