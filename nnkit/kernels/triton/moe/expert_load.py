"""expert_load on logits [T, E] and indices [T, k]. Integer atomics are exact in any order."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, own_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import cdiv, row_tile


@jit_kernel(do_not_specialize=["tokens"])
def _expert_load(
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, exists = own_rows(tokens, ROWS)
    expert = tl.arange(0, COLUMNS)
    logits = load(logits_ptr + token * EXPERTS + expert[None, :], expert[None, :] < EXPERTS)
    finite = tl.min(tl.where(tl.abs(logits) < float("inf"), 1, 0), 1, keep_dims=True)
    chosen = tl.zeros((ROWS, COLUMNS), tl.int32)
    for rank in tl.static_range(TOP_K):
        chosen += tl.where(tl.load(indices_ptr + token * TOP_K + rank) == expert[None, :], finite, 0)
    counts = tl.sum(tl.where(exists, chosen, 0), 0)
    tl.atomic_add(counts_ptr + expert, counts.to(tl.int64), (expert < EXPERTS) & (counts > 0), sem="relaxed")


def expert_load_forward(logits: Tensor, indices: Tensor, counts: Tensor) -> None:
    tokens, tile = indices.shape[:-1].numel(), row_tile(len(counts), 1024, 4096)
    _expert_load[(cdiv(tokens, tile.rows),)](
        logits, indices, counts.zero_(), tokens, len(counts), indices.shape[-1], **tile.options()
    )
