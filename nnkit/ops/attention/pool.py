"""The compressor's pooling, in one pass each way. Only attention layers call it."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.attention import pool as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like

# A channel's rows are held in registers.
MAX_POOLED = 1024


@kernel()
def pool_forward(values: Tensor, gates: Tensor, bias: Tensor, spans: Tensor, blocks: int) -> Tensor:
    return values.new_empty((*spans.shape[:-1], values.shape[-1] // blocks))


@kernel()
def pool_backward(
    grad: Tensor, values: Tensor, gates: Tensor, bias: Tensor, spans: Tensor, blocks: int
) -> tuple[Tensor, Tensor, Tensor]:
    return like(values), like(gates), like(bias)


def _limit(values: Tensor, gates: Tensor, bias: Tensor, spans: Tensor, blocks: int) -> str | None:
    rows = blocks * bias.shape[0]
    return f"the kernels pool up to {MAX_POOLED} tokens, got {rows}" if rows > MAX_POOLED else None


pool = op(eager.pool, eager.check_pool, limit=_limit, definition_on=("tilelang",))(
    differentiable(pool_forward, pool_backward, wrt=["values", "gates", "bias"])
)
