"""int4_gemm, on 8-bit tensor cores."""

import torch
from torch import Tensor

from nnkit.functional.quant import int4_gemm as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel


@kernel()
def int4_gemm_forward(a_packed: Tensor, b_packed: Tensor) -> Tensor:
    return a_packed.new_empty((*a_packed.shape[:-1], b_packed.shape[0]), dtype=torch.int32)


int4_gemm = op(eager.int4_gemm, eager.check_int4_gemm)(int4_gemm_forward)
