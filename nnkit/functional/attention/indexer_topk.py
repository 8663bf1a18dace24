"""The lightning indexer's choice of keys for each token."""

import math

import torch
from einops import einsum
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import as_operands, compute_dtype, no_autocast
from nnkit.functional.attention.keys import check_queries_and_keys
from nnkit.functional.selection.topk import topk as select

# Products held at once, of which there is one for each token, head and key.
_AT_ONCE = 2**26


def check_indexer_topk(
    q: Tensor, keys: Tensor, weights: Tensor, topk: int, ratio: int, begin: Tensor | None, end: Tensor | None
) -> None:
    check_queries_and_keys(q, "keys", keys)
    check.tensor("weights", weights, q.shape[:-1], device=q.device)
    check.integer("topk", topk)
    check.integer("ratio", ratio)
    for name, bound in (("begin", begin), ("end", end)):
        if bound is not None:
            check.tensor(name, bound, q.shape[:-2], dtypes=check.INDICES, device=q.device)
    if end is None and keys.shape[-2] != q.shape[-3] // ratio:
        raise ValueError(
            f"keys: expected one for every {ratio} of the {q.shape[-3]} tokens, got {keys.shape[-2]}. "
            "Give their `ratio`, or each token's `end`"
        )


def causal_ends(q: Tensor, ratio: int) -> Tensor:
    """How many blocks of `ratio` tokens are whole at each token."""
    return (torch.arange(1, q.shape[-3] + 1, dtype=torch.int32, device=q.device) // ratio).expand(q.shape[:-2])


def indexer_topk(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    topk: int,
    *,
    ratio: int = 4,
    begin: Tensor | None = None,
    end: Tensor | None = None,
) -> Tensor:
    """Each token's best keys by Σ over heads of weight·ReLU(q·key), as int32 [..., T, topk].

    q is [..., T, h, d], keys [..., S, d] and weights [..., T, h]. A token chooses among the keys from `begin` [..., T]
    up to `end` [..., T]. By default key j stands for block j of `ratio` tokens, and is seen once that block is whole.

    The indices ascend, and then -1 fills the row. A tie goes to the lower index, and NaN counts as infinity.
    """
    check_indexer_topk(q, keys, weights, topk, ratio, begin, end)
    keys, q = as_operands("keys", keys.detach(), q.detach())
    end, dtype = causal_ends(q, ratio) if end is None else end, compute_dtype(q)
    if keys.shape[-2] == 0 or end.numel() == 0:
        return end.new_full((*end.shape, topk), -1, dtype=torch.int32)

    def choose(part: slice) -> Tensor:
        with no_autocast(q.device):
            products = einsum(q[..., part, :, :].to(dtype), keys.to(dtype), "... t h d, ... s d -> ... t h s")
        scores = (products.relu() * weights[..., part, :, None].detach()).sum(-2)
        scores, first = scores.nan_to_num(math.inf, math.inf, -math.inf), None if begin is None else begin[..., part]
        return select(scores, topk, False, first, end[..., part], torch.int32, idx_oob_fill_value=-1)[1]

    # A compiler fuses the sum over heads, and would unroll the loop.
    if torch.compiler.is_compiling():
        return choose(slice(None))
    step = max(_AT_ONCE // (math.prod(keys.shape[:-1]) * q.shape[-2]), 1)
    return torch.cat([choose(slice(start, start + step)) for start in range(0, q.shape[-3], step)], -2)
