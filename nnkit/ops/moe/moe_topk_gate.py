"""moe_topk_gate, one launch in each direction."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.moe import moe_topk_gate as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import routing_limit


@kernel()
def moe_topk_gate_forward(
    logits: Tensor,
    top_k: int,
    scoring: str,
    bias: Tensor | None,
    route_scale: float,
    normalize: bool,
    num_groups: int,
    top_groups: int,
    mask: Tensor | None,
    replayed: Tensor | None,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the indices and, if `save`, a copy of them, since the caller may renumber its own in place."""
    shape = (*logits.shape[:-1], top_k)
    indices, chosen = (
        logits.new_empty(shape, dtype=torch.int64),
        logits.new_empty(shape if save else 0, dtype=torch.int64),
    )
    return floats(logits, *shape), indices, chosen


@kernel()
def moe_topk_gate_backward(
    grad: Tensor, logits: Tensor, chosen: Tensor, scoring: str, route_scale: float, normalize: bool
) -> Tensor:
    """A masked token has chosen -1, so this needs no mask."""
    return like(logits)


_gate = differentiable(
    moe_topk_gate_forward, moe_topk_gate_backward, wrt=["logits"], returns=["weights", "indices"], keeps=["chosen"]
)


@op(eager.moe_topk_gate, eager.check_moe_topk_gate, limit=lambda logits, k, *_: routing_limit(k, logits.shape[-1]))
def moe_topk_gate(backend: str, logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *scoring, num_groups, top_groups, mask, indices = rest
    if indices is not None:
        eager.require_known_experts(indices, logits.shape[-1])
    if top_groups is None or top_groups == num_groups:
        num_groups = top_groups = 1
    return _gate(backend, logits, *scoring, num_groups, top_groups, mask, indices)
