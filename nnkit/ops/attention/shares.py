"""The attention that each listed key got. Only attention layers call it."""

from torch import Tensor

from nnkit._precision import as_operands
from nnkit.functional.attention import shares as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel


@kernel()
def shares_forward(q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor) -> Tensor:
    return floats(q, *indices.shape)


@op(eager.attention_shares, eager.check_attention_shares, definition_on=("tilelang",))
def attention_shares(backend: str, q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor) -> Tensor:
    kv, q = as_operands("kv", kv.detach(), q.detach())
    return shares_forward(backend, q, kv, indices, lse.detach())
