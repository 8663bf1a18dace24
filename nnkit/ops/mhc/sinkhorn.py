"""mhc_sinkhorn, with every round in registers."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.mhc import sinkhorn as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like
from nnkit.ops._limits import stream_limit


@kernel()
def sinkhorn_forward(logits: Tensor, iters: int, eps: float) -> Tensor:
    return like(logits)


@kernel()
def sinkhorn_backward(logits: Tensor, grad: Tensor, iters: int, eps: float) -> Tensor:
    return like(logits)


def _limit(logits: Tensor, iters: int, eps: float) -> str | None:
    return stream_limit(logits.shape[-1], sinkhorn_iters=iters)


_sinkhorn = differentiable(sinkhorn_forward, sinkhorn_backward, wrt=["logits"])
mhc_sinkhorn = op(eager.mhc_sinkhorn, eager.check_mhc_sinkhorn, limit=_limit)(_sinkhorn)
