"""topk_gate, in one launch."""

import torch
from torch import Tensor

from nnkit.functional.moe import topk_gate as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel
from nnkit.ops._limits import routing_limit


@kernel()
def topk_gate_forward(scores: Tensor, top_k: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], top_k), dtype=torch.int64)


topk_gate = op(eager.topk_gate, eager.check_topk_gate, limit=lambda scores, k: routing_limit(k, scores.shape[-1]))(
    topk_gate_forward
)
