"""The indexer's scores of its chosen keys. Only attention layers call it."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit._precision import as_operands
from nnkit.functional.attention import indexer_scores as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import head_limit


@kernel()
def indexer_scores_forward(q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    return floats(q, *indices.shape)


@kernel()
def indexer_scores_backward(
    grad: Tensor, q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return like(q), like(keys), like(weights)


_scores = differentiable(indexer_scores_forward, indexer_scores_backward, wrt=["q", "keys", "weights"])


@op(
    eager.indexer_scores,
    eager.check_indexer_scores,
    limit=lambda q, *_: head_limit(q.shape[-1]),
    definition_on=("tilelang",),
)
def indexer_scores(backend: str, q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    keys, q = as_operands("keys", keys, q)
    return _scores(backend, q, keys, weights, indices)
