"""mhc_pre_apply_mix, one pass in each direction."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.mhc import pre_apply_mix as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import limit_of_streams
from nnkit.ops.mhc._outputs import one_stream


@kernel()
def pre_apply_mix_forward(x: Tensor, pre: Tensor) -> Tensor:
    return one_stream(x)


@kernel()
def pre_apply_mix_backward(grad: Tensor, x: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    return like(x), like(pre)


@kernel()
def pre_grad(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of pre alone."""
    return floats(x, *x.shape[:-1])


_pre_apply_mix = differentiable(pre_apply_mix_forward, pre_apply_mix_backward, wrt=["x", "pre"])
mhc_pre_apply_mix = op(eager.mhc_pre_apply_mix, eager.check_mhc_pre_apply_mix, limit=limit_of_streams)(_pre_apply_mix)
