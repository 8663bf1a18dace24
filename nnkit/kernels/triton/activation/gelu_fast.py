"""gelu_fast in both directions, as x·sigmoid(2u) with u = √(2/π)·(x + 0.044715·x³)."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import narrow, quick_sigmoid
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import FUSING, cdiv

# A program's values, and warps.
_SIZE, _WARPS = 2048, 8


@triton.jit
def _apply(x_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> None:
    """Store the value, or given an incoming gradient, the input's."""
    LINEAR: tl.constexpr = 1.5957691216057308
    CUBIC: tl.constexpr = 0.044715 * LINEAR
    x = tl.load(x_ptr + offsets, mask).to(tl.float32)
    if grad_ptr is not None:
        grad = tl.load(grad_ptr + offsets, mask).to(tl.float32)
    square = x * x
    opening = quick_sigmoid(x * (LINEAR + CUBIC * square))
    result = x * opening
    if grad_ptr is not None:
        result = grad * (opening + result * (1.0 - opening) * (LINEAR + 3 * CUBIC * square))
    tl.store(out_ptr + offsets, narrow(result, out_ptr.dtype.element_ty), mask)


@jit_kernel(do_not_specialize=["count"])
def _gelu_fast(x_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, count: tl.int64, SIZE: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * SIZE
    if start + SIZE <= count:
        _apply(x_ptr, grad_ptr, out_ptr, start + tl.arange(0, SIZE), None)
    else:
        # A mask by a count of unknown alignment means one access a value. Short steps keep those to few registers.
        while start < count:
            offsets = start + tl.arange(0, 512)
            _apply(x_ptr, grad_ptr, out_ptr, offsets, offsets < count)
            start += 512


def _launch(x: Tensor, grad: Tensor | None, out: Tensor) -> None:
    count = x.numel()
    _gelu_fast[(cdiv(count, _SIZE),)](x, grad, out, count, _SIZE, num_warps=_WARPS, **FUSING)


def gelu_fast_forward(x: Tensor, out: Tensor) -> None:
    _launch(x, None, out)


def gelu_fast_backward(x: Tensor, grad: Tensor, grad_x: Tensor) -> None:
    _launch(x, grad, grad_x)
