"""moe_topk_gate on logits [T, E]. Backward needs only the logits and the indices."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, own_rows, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.best_experts import (
    SLOTS,
    best_experts,
    chunk_columns,
    keep_best_groups,
    lane_keys,
    load_chunks,
    row_options,
)
from nnkit.kernels.triton.moe.scoring import score_of, slope_of, softmax_terms
from nnkit.kernels.triton.tiles import cdiv


@triton.jit
def _gather(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load [ROWS, SLOTS] from anywhere. Along two axes, the compiler would trade slots between warps to do it."""
    return tl.reshape(load(pointer + tl.ravel(offsets), tl.ravel(mask)), offsets.shape)


@jit_kernel(do_not_specialize=["tokens"])
def _moe_topk_gate_forward(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    replayed_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    tokens: int,
    route_scale: float,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, exists = own_rows(tokens, ROWS)
    slot = tl.arange(0, SLOTS)[None, :]
    row, at = token * (GROUPS * SIZE), token * TOP_K + slot
    columns, real = chunk_columns(GROUPS, SIZE, SPAN, LANES, VECTOR, CHUNKS)
    logits = load_chunks(logits_ptr + row, columns, real)
    peak, inverse = softmax_terms(logits, SCORING)

    if replayed_ptr is None:
        ranked = ()
        for chunk in tl.static_range(CHUNKS):
            scores = score_of(logits[chunk], peak, inverse, SCORING)
            if bias_ptr is not None:
                # Loaded for each row, since one shared row would pass through shared memory.
                scores += load(tl.broadcast_to(bias_ptr + columns[chunk], scores.shape), real[chunk])
            ranked += (scores,)
        keys, experts = lane_keys(ranked, real, SIZE, SPAN, LANES, VECTOR)
        if TOP_GROUPS < GROUPS:
            keys = keep_best_groups(keys, GROUPS, TOP_GROUPS, SPAN, LANES)
        chosen = best_experts(keys, experts, TOP_K)
    else:
        chosen = tl.load(replayed_ptr + at, slot < TOP_K, other=-1)
    if mask_ptr is not None:
        chosen = tl.where(tl.load(mask_ptr + token), chosen, -1)

    # Scoring the chosen logits again costs less than carrying every score through the sort.
    filled = (chosen >= 0) & (chosen < GROUPS * SIZE)
    weights = tl.where(filled, score_of(_gather(logits_ptr, row + chosen, filled), peak, inverse, SCORING), 0.0)
    if NORMALIZE:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    tl.store(weights_ptr + at, weights * route_scale, exists & (slot < TOP_K))
    tl.store(indices_ptr + at, chosen, exists & (slot < TOP_K))
    if copy_ptr is not None:
        tl.store(copy_ptr + at, chosen, exists & (slot < TOP_K))


@jit_kernel(do_not_specialize=["tokens"])
def _moe_topk_gate_backward(
    grad_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    route_scale: float,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, exists = own_rows(tokens, ROWS)
    slot = tl.arange(0, SLOTS)[None, :]
    row, at = token * (GROUPS * SIZE), token * TOP_K + slot
    columns, real = chunk_columns(GROUPS, SIZE, SPAN, LANES, VECTOR, CHUNKS)
    logits = load_chunks(logits_ptr + row, columns, real)
    peak, inverse = softmax_terms(logits, SCORING)

    chosen = tl.load(indices_ptr + at, slot < TOP_K, other=-1)
    filled = (chosen >= 0) & (chosen < GROUPS * SIZE)
    chosen = tl.where(filled, chosen, -1).to(tl.int32)
    logit = _gather(logits_ptr, row + chosen, filled)
    score = score_of(logit, peak, inverse, SCORING)
    slope, score = slope_of(logit, score, SCORING), tl.where(filled, score, 0.0)
    grad = tl.where(filled, load(grad_ptr + at, slot < TOP_K), 0.0) * route_scale
    if NORMALIZE:
        total = tl.sum(score, 1, keep_dims=True) + 1e-20
        if TOP_K > 1:
            # Division is approximate, and the gradient of a token's only filled slot should be exactly 0.
            grad -= tl.sum(grad * tl.where(score == total, 1.0, score / total), 1, keep_dims=True)
        grad /= total
    grad = tl.where(filled, grad * slope, 0.0)

    # A replay may name an expert twice, so each slot takes the sum over the slots of its expert.
    summed, bits = tl.zeros(grad.shape, tl.float32), grad.to(tl.int32, bitcast=True)
    for rank in tl.static_range(TOP_K):
        # An integer sum over a warp is one instruction.
        expert = tl.sum(tl.where(slot == rank, chosen, 0), 1, keep_dims=True)
        term = tl.sum(tl.where(slot == rank, bits, 0), 1, keep_dims=True).to(tl.float32, bitcast=True)
        summed = tl.where(chosen == expert, summed + term, summed)

    if SCORING == "softmax":
        # A masked token has no filled slot, and its logits may be anything.
        live, through_sum = tl.max(chosen, 1, keep_dims=True) >= 0, -tl.sum(grad, 1, keep_dims=True)
        summed += through_sum * score
    for chunk in tl.static_range(CHUNKS):
        unchosen = tl.zeros(logits[chunk].shape, tl.float32)
        if SCORING == "softmax":
            unchosen = tl.where(live, through_sum * score_of(logits[chunk], peak, inverse, SCORING), 0.0)
        store(out_ptr + row + columns[chunk], unchosen, exists & real[chunk])
    # Overwriting the chosen experts costs less than comparing every expert with every slot.
    tl.debug_barrier()
    store(out_ptr + tl.ravel(row + chosen), tl.ravel(summed), tl.ravel(exists & filled))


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
    weights: Tensor,
    indices: Tensor,
    chosen: Tensor,
) -> None:
    tokens, options = indices.numel() // top_k, row_options(logits.shape[-1], num_groups)
    settings = (route_scale, top_k, scoring, normalize, top_groups)
    _moe_topk_gate_forward[(cdiv(tokens, options["ROWS"]),)](
        logits, bias, mask, replayed, weights, indices, chosen if save else None, tokens, *settings, **options
    )


def moe_topk_gate_backward(
    grad: Tensor, logits: Tensor, indices: Tensor, scoring: str, route_scale: float, normalize: bool, out: Tensor
) -> None:
    top_k = indices.shape[-1]
    tokens, options = indices.numel() // top_k, row_options(logits.shape[-1])
    _moe_topk_gate_backward[(cdiv(tokens, options["ROWS"]),)](
        grad, logits, indices, out, tokens, route_scale, top_k, scoring, normalize, **options
    )
