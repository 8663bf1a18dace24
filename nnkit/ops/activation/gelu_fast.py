"""gelu_fast, one launch in each direction."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.activation import gelu_fast as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like
from nnkit.ops._limits import needs_torch_ops


@kernel()
def gelu_fast_forward(x: Tensor) -> Tensor:
    return like(x)


@kernel()
def gelu_fast_backward(x: Tensor, grad: Tensor) -> Tensor:
    return like(x)


gelu_fast = op(eager.gelu_fast, eager.check_gelu_fast, limit=needs_torch_ops)(
    differentiable(gelu_fast_forward, gelu_fast_backward, wrt=["x"])
)
