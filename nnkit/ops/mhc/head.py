"""mhc_head, with the gradient of x written once."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.mhc import head as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel
from nnkit.ops._limits import limit_of_streams
from nnkit.ops.mhc._outputs import one_stream
from nnkit.ops.mhc.coefficients import enter_backward


@kernel()
def head_forward(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the mix that made it, and the statistics that backward needs."""
    return one_stream(x), floats(x, *x.shape[:-1]), floats(x, *x.shape[:-2], fn.shape[0] + 1)


def _backward(
    backend: str, grad: Tensor, x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, pre: Tensor, stats: Tensor
) -> tuple[Tensor, ...]:
    return enter_backward(backend, x, fn, scale, base, pre, None, stats, grad, None, None, None, 0, 0.0)


_head = differentiable(head_forward, _backward, wrt=["x", "fn", "scale", "base"], keeps=["pre", "stats"])


@op(eager.mhc_head, eager.check_mhc_head, limit=limit_of_streams)
def mhc_head(backend: str, x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *numbers: float) -> Tensor:
    return _head(backend, x.contiguous(), fn.float(), scale.float(), base.float(), *numbers)
