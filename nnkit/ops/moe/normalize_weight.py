"""normalize_weight, one launch in each direction."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.moe import normalize_weight as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like
from nnkit.ops._limits import routing_limit


@kernel()
def normalize_weight_forward(weights: Tensor) -> Tensor:
    return like(weights)


@kernel()
def normalize_weight_backward(weights: Tensor, grad: Tensor) -> Tensor:
    return like(weights)


normalize_weight = op(eager.normalize_weight, eager.check_normalize_weight, limit=lambda w: routing_limit(w.shape[-1]))(
    differentiable(normalize_weight_forward, normalize_weight_backward, wrt=["weights"])
)
