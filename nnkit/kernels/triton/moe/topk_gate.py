"""topk_gate on scores [T, E]."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import own_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.best_experts import (
    SLOTS,
    best_experts,
    chunk_columns,
    lane_keys,
    load_chunks,
    row_options,
)
from nnkit.kernels.triton.tiles import cdiv


@jit_kernel(do_not_specialize=["tokens"])
def _topk_gate(
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, exists = own_rows(tokens, ROWS)
    columns, real = chunk_columns(GROUPS, SIZE, SPAN, LANES, VECTOR, CHUNKS)
    scores = load_chunks(scores_ptr + token * (GROUPS * SIZE), columns, real)
    keys, experts = lane_keys(scores, real, SIZE, SPAN, LANES, VECTOR)
    slot = tl.arange(0, SLOTS)[None, :]
    tl.store(indices_ptr + token * TOP_K + slot, best_experts(keys, experts, TOP_K), exists & (slot < TOP_K))


def topk_gate_forward(scores: Tensor, top_k: int, indices: Tensor) -> None:
    tokens, options = indices.numel() // top_k, row_options(scores.shape[-1])
    _topk_gate[(cdiv(tokens, options["ROWS"]),)](scores, indices, tokens, top_k, **options)
