"""SwiGLU's device functions."""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, quick_sigmoid


@triton.jit
def clamped(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tuple:
    if limit is not None:
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
    return gate, up


@triton.jit
def load_swiglu(gate_ptrs: tl.tensor, mask: tl.tensor, limit: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """SiLU(gate)·up in float32, where up lies WIDTH past its gate."""
    gate, up = clamped(load(gate_ptrs, mask), load(gate_ptrs + WIDTH, mask), limit)
    return gate * quick_sigmoid(gate) * up
