"""int4_gemm: one kernel unpacks the tokens' codes, and a second multiplies."""

import torch
from torch import Tensor

from nnkit.kernels.triton.quant.int4_codes import unpacked_codes
from nnkit.kernels.triton.quant.int4_launch import multiply, new_arrivals
from nnkit.kernels.triton.quant.int4_tiles import choose_tile


def int4_gemm_forward(a_packed: Tensor, b_packed: Tensor, out: Tensor) -> None:
    a_packed, b_packed = a_packed.view(torch.uint8), b_packed.view(torch.uint8)
    outputs, size = b_packed.shape
    if tokens := out.numel() // outputs:
        tile = choose_tile(tokens, outputs, size, 0, out.device)
        arrivals = new_arrivals(out, tile)
        codes = unpacked_codes(a_packed, arrivals)
        multiply(codes, b_packed, out, (None, None, None), 0, arrivals, tile)
