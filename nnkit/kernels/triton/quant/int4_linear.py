"""int4_linear: one kernel rounds the tokens to codes, and a second multiplies."""

from torch import Tensor

from nnkit.kernels.triton.quant.int4_codes import quantized_codes
from nnkit.kernels.triton.quant.int4_launch import multiply, new_arrivals
from nnkit.kernels.triton.quant.int4_tiles import choose_tile


def int4_linear_forward(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, group: int, top: int, least_amax: float, out: Tensor
) -> None:
    outputs, size = weight.shape
    if tokens := out.numel() // outputs:
        tile = choose_tile(tokens, outputs, size, group, out.device)
        arrivals = new_arrivals(out, tile)
        codes, token_scales = quantized_codes(x, top, least_amax, arrivals)
        multiply(codes, weight, out, (scales, token_scales, bias), group, arrivals, tile)
