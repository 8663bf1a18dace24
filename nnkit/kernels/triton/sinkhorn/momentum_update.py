"""sinkhorn_momentum_update, on tensors of any shape."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import FUSING, cdiv

_BLOCK = 2048


@triton.jit
def _update_block(
    pointers: tl.tuple, at: tl.tensor, mask: tl.tensor, beta: float, one_minus_beta: float, NESTEROV: tl.constexpr
) -> None:
    grad_ptr, buffer_ptr, direction_ptr = pointers
    fresh = one_minus_beta * load(grad_ptr + at, mask)
    momentum = tl.fma(load(buffer_ptr + at, mask), beta, fresh)
    store(buffer_ptr + at, momentum, mask)
    tl.store(direction_ptr + at, tl.fma(momentum, beta, fresh) if NESTEROV else momentum, mask)


@jit_kernel(do_not_specialize=["count"])
def _momentum_update(
    grad_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    count: tl.int64,
    beta: float,
    one_minus_beta: float,
    NESTEROV: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, pointers = tl.program_id(0).to(tl.int64) * BLOCK, (grad_ptr, buffer_ptr, direction_ptr)
    at = start + tl.arange(0, BLOCK)
    # Under a mask of unknown length, values would move one at a time.
    if start + BLOCK <= count:
        _update_block(pointers, at, tl.full((BLOCK,), True, tl.int1), beta, one_minus_beta, NESTEROV)
    else:
        _update_block(pointers, at, at < count, beta, one_minus_beta, NESTEROV)


def momentum_update(grad: Tensor, buffer: Tensor, beta: float, nesterov: bool, direction: Tensor) -> None:
    count = grad.numel()
    _momentum_update[(cdiv(count, _BLOCK),)](grad, buffer, direction, count, beta, 1 - beta, nesterov, _BLOCK, **FUSING)
