"""The precision of the matrix products between the streams and float32 operands."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnkit.kernels.triton.device import INTERPRETED, narrow
from nnkit.kernels.triton.launch import hardware, power_of_two


def precision(x: Tensor) -> str:
    """How products of float32 operands run for streams x: TF32 where x is 16-bit or torch allows it."""
    allowed = x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and hardware(x.device).has_tf32 else "ieee"


def padded_mixes(mixes: int) -> int:
    """The rows of fn, padded to a size that tl.dot takes."""
    return max(power_of_two(mixes), 16)


@triton.jit
def add_product(total: tl.tensor, stream: tl.tensor, wide: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + stream @ wide, where `wide` is float32 and `stream` is as stored."""
    if stream.dtype == tl.bfloat16:
        # Two bfloat16 halves keep 16 bits of `wide` to TF32's 11, and the stream needs no conversion.
        high = narrow(wide, tl.bfloat16)
        low = narrow(wide - high.to(tl.float32), tl.bfloat16)
        if INTERPRETED:
            stream, high, low = stream.to(tl.float32), high.to(tl.float32), low.to(tl.float32)
        total = tl.dot(stream, high, tl.dot(stream, low, total))
    else:
        total = tl.dot(stream.to(tl.float32), wide, total, input_precision=PRECISION)
    return total
