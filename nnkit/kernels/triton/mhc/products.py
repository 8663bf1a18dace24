"""The precision of the matrix products between the streams and float32 operands."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, narrow, narrow_for_reuse
from nnkit.kernels.triton.launch import hardware, power_of_two


def precision(x: Tensor) -> str:
    """How products of float32 operands run for streams x: TF32 where x is 16-bit or torch allows it."""
    allowed = x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and hardware(x.device).has_tf32 else "ieee"


def is_tuned(x: Tensor) -> bool:
    """Whether the large, pipelined tiles fit. Other streams and devices get small ones that fit anywhere."""
    return x.dtype == torch.bfloat16 and x.shape[-2] <= 4 and hardware(x.device).roomy


def padded_mixes(mixes: int) -> int:
    """The rows of fn, padded to a size that tl.dot takes."""
    return max(power_of_two(mixes), 16)


@triton.jit
def split_wide(wide: tl.tensor, STREAM_DTYPE: tl.constexpr) -> tl.tuple:
    """A float32 operand as the terms that `add_product` multiplies a stream by."""
    if tl.bfloat16 == STREAM_DTYPE:
        # Two bfloat16 halves keep 16 bits to TF32's 11, and the stream needs no conversion.
        high = narrow_for_reuse(wide, tl.bfloat16)
        terms = (narrow(wide - high.to(tl.float32), tl.bfloat16), high)
    else:
        terms = (wide,)
    return terms


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + left @ right, of a stream as it is stored and one of `split_wide`'s terms."""
    if left.dtype == tl.bfloat16 and not INTERPRETED:
        total = tl.dot(left, right, total)
    else:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def back_project(grad_projection: tl.tensor, fn: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """grad_projection [ROWS, mixes] @ fn.T, for a tile fn [COLUMNS, mixes]."""
    product = tl.trans(tl.dot(fn, tl.trans(grad_projection), input_precision=PRECISION))
    # A scan over one element changes nothing, but the tensor cores' layout does not spread past it. In that
    # layout a thread has several tokens, and their coefficients would spill.
    return tl.reshape(tl.cumsum(product[:, :, None], 2), product.shape)
