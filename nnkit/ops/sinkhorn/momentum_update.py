"""sinkhorn_momentum_update, in one pass."""

from torch import Tensor

from nnkit.functional.sinkhorn import momentum_update as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel


@kernel(mutates=("buffer",))
def momentum_update(grad: Tensor, buffer: Tensor, beta: float, nesterov: bool) -> Tensor:
    return floats(grad, *grad.shape)


sinkhorn_momentum_update = op(eager.sinkhorn_momentum_update, eager.check_sinkhorn_momentum_update)(momentum_update)
