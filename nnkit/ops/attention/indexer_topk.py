"""indexer_topk, with the scores of only a chunk of tokens in memory."""

from typing import Any

import torch
from torch import Tensor

from nnkit._precision import as_operands
from nnkit.functional.attention import indexer_topk as eager
from nnkit.functional.selection.topk import require_valid_rows
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel
from nnkit.ops._limits import head_limit
from nnkit.ops.selection.topk import selection_limit


def _require_valid_bounds(q: Tensor, keys: Tensor, weights: Tensor, begin: Tensor, end: Tensor, topk: int) -> None:
    require_valid_rows(keys.mT, begin, end, None, torch.int32)


@kernel(asserts=_require_valid_bounds)
def choose_keys(q: Tensor, keys: Tensor, weights: Tensor, begin: Tensor, end: Tensor, topk: int) -> Tensor:
    return q.new_empty((*q.shape[:-2], topk), dtype=torch.int32)


def _limit(q: Tensor, keys: Tensor, weights: Tensor, topk: int, *_: object) -> str | None:
    return head_limit(q.shape[-1]) or selection_limit(keys.mT, topk)


@op(eager.indexer_topk, eager.check_indexer_topk, limit=_limit, definition_on=("tilelang",))
def indexer_topk(backend: str, q: Tensor, keys: Tensor, weights: Tensor, topk: int, *rest: Any) -> Tensor:
    ratio, begin, end = rest
    keys, q = as_operands("keys", keys.detach(), q.detach())
    end = eager.causal_ends(q, ratio) if end is None else end
    return choose_keys(backend, q, keys, weights.detach(), torch.zeros_like(end) if begin is None else begin, end, topk)
