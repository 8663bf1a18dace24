"""engram_gate, one pass in each direction."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.engram import gate as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import limit_of_streams


@kernel()
def gate_forward(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    clamp_value: float,
    eps: float,
    mask: Tensor | None,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """The output and, if `save`, the statistics [..., n, 4]: dot, gate, rstd of x, rstd of the key; 0 if masked."""
    return like(x), floats(x, *x.shape[:-1], 4 if save else 0)


@kernel("gate_backward")
def gate_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    mask: Tensor | None,
    stats: Tensor,
    clamp_value: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return like(x), like(kv), like(weight_hidden), like(weight_embed)


engram_gate = op(eager.engram_gate, eager.check_engram_gate, limit=limit_of_streams)(
    differentiable(gate_forward, gate_backward, wrt=["x", "kv", "weight_hidden", "weight_embed"], keeps=["stats"])
)
