"""topk's backward: the values' gradients at their positions, and zeros elsewhere."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import FUSING, cdiv

SLOTS = 1024


@jit_kernel(do_not_specialize=["slots", "k", "length"])
def _scatter_selection(
    grad_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    grad_input_ptr: tl.tensor,
    slots: tl.int64,
    k: int,
    length: int,
    SLOTS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    position = tl.load(positions_ptr + slot, slot < slots, other=-1)
    tl.store(grad_input_ptr + slot // k * length + position, tl.load(grad_ptr + slot, slot < slots), position >= 0)


def topk_backward(grad: Tensor, positions: Tensor, length: int, grad_input: Tensor) -> None:
    slots = grad.numel()
    _scatter_selection[(cdiv(slots, SLOTS),)](
        grad, positions, grad_input.zero_(), slots, grad.shape[-1], length, SLOTS, **FUSING
    )
