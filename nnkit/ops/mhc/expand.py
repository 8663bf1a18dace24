"""mhc_expand, one pass in each direction."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.mhc import expand as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc._outputs import one_stream


@kernel()
def expand_forward(x: Tensor, streams: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], streams, x.shape[-1]))


@kernel()
def expand_backward(grad: Tensor) -> Tensor:
    return one_stream(grad)


mhc_expand = op(eager.mhc_expand, eager.check_mhc_expand, limit=lambda x, streams: stream_limit(streams, x.shape[-1]))(
    differentiable(expand_forward, expand_backward, wrt=["x"])
)
