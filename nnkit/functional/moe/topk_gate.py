"""The choice of each token's best experts."""

import math

from torch import Tensor

from nnkit import _checks as check


def check_topk_gate(scores: Tensor, top_k: int) -> None:
    check.tensor("scores", scores, (..., "experts"))
    check.integer("top_k", top_k, high=scores.shape[-1])


def topk_gate(scores: Tensor, top_k: int) -> Tensor:
    """The int64 indices [..., top_k] of the largest scores [..., E], best first.

    A tie goes to the lower index. NaN counts as +inf, so the indices are always distinct and valid.
    """
    check_topk_gate(scores, top_k)
    # Adding 0 turns -0 into +0, which a radix sort could tell apart.
    keys = scores.detach().nan_to_num(math.inf, math.inf, -math.inf) + 0.0
    # torch.topk promises no order among ties.
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :top_k].contiguous()
