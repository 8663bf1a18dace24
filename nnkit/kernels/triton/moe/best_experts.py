"""Choosing a token's best experts, with one warp per token.

Instructions, not bytes, set the time. So each lane sorts its few experts once, and a round of the choice
looks only at the lanes' heads. Lanes' values are a tuple of [ROWS, LANES] tensors, one per register.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from nnkit.kernels.triton.device import from_order_key, order_key, registers
from nnkit.kernels.triton.tiles import FUSING, cdiv, power_of_two

# Tokens per program, and warps to share them.
TOKENS, WARPS = 4, 4
# Experts in a lane, past which a token takes more warps.
MAX_DEPTH = 32
# A token's choices are padded to a warp, so that they stay in the warp that made them.
SLOTS = tl.constexpr(32)
# Below the key of -inf.
_NOTHING = tl.constexpr(-(2**31))
_NO_EXPERT = tl.constexpr(2**31 - 1)


@functools.cache
def row_options(experts: int, groups: int = 1) -> dict[str, Any]:
    """Launch settings. Each group has SPAN lanes, and a lane takes VECTOR neighbours from each of CHUNKS loads."""
    size, padded = experts // groups, power_of_two(groups)
    span = max(32 // padded, power_of_two(cdiv(size, MAX_DEPTH)))
    vector = next(count for count in (4, 2, 1) if size % count == 0 and count < 2 * cdiv(size, span))
    lanes = padded * span
    rows, warps = (TOKENS, WARPS) if lanes == 32 else (1, min(lanes // 32, 8))
    return {
        "GROUPS": groups,
        "SIZE": size,
        "SPAN": span,
        "LANES": lanes,
        "VECTOR": vector,
        "CHUNKS": cdiv(size, span * vector),
        # The interpreter's time goes by programs, whatever their size.
        "ROWS": 32 if triton.knobs.runtime.interpret else rows,
        "num_warps": warps,
        **FUSING,
    }


@triton.jit
def chunk_columns(
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tuple:
    """For each chunk, its experts [1, LANES·VECTOR] and which of them exist."""
    WIDTH: tl.constexpr = SPAN * VECTOR
    column = tl.arange(0, LANES * VECTOR)[None, :]
    experts, real = (), ()
    for chunk in tl.static_range(CHUNKS):
        within = chunk * WIDTH + column % WIDTH
        experts += (column // WIDTH * SIZE + within,)
        if LANES == GROUPS * SPAN and (chunk + 1) * WIDTH <= SIZE:
            real += (tl.full(column.shape, True, tl.int1),)
        else:
            real += ((within < SIZE) & (column < GROUPS * WIDTH),)
    return experts, real


@triton.jit
def load_chunks(row_ptr: tl.tensor, experts: tl.tuple, real: tl.tuple) -> tl.tuple:
    """Rows as float32 chunks, with -inf in the padding. Loaded whole, a row would spread over several warps."""
    chunks = ()
    for chunk in tl.static_range(len(experts)):
        values = tl.load(row_ptr + experts[chunk], real[chunk], other=0.0).to(tl.float32)
        chunks += (tl.where(real[chunk], values, -float("inf")),)
    return chunks


@triton.jit
def lane_keys(
    scores: tl.tuple, real: tl.tuple, SIZE: tl.constexpr, SPAN: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """Chunks of scores as each lane's keys and their experts, which rise from register to register."""
    lane = tl.broadcast_to(tl.arange(0, LANES)[None, :], (scores[0].shape[0], LANES))
    first = lane // SPAN * SIZE + lane % SPAN * VECTOR
    keys, experts = (), ()
    for chunk in tl.static_range(len(scores)):
        keys += registers(tl.where(real[chunk], order_key(scores[chunk]), _NOTHING), VECTOR)
        for offset in tl.static_range(VECTOR):
            experts += (first + (chunk * SPAN * VECTOR + offset),)
    return keys, experts


@triton.jit
def keep_best_groups(
    keys: tl.tuple, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SPAN: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """Set the keys to that of -inf outside the groups whose two best scores have the largest sum."""
    ROWS: tl.constexpr = keys[0].shape[0]
    best, second = keys[0], tl.full((ROWS, LANES), _NOTHING, tl.int32)
    for depth in tl.static_range(1, len(keys)):
        second = tl.maximum(second, tl.minimum(best, keys[depth]))
        best = tl.maximum(best, keys[depth])
    best, second = tl.reshape(best, (ROWS, LANES // SPAN, SPAN)), tl.reshape(second, (ROWS, LANES // SPAN, SPAN))
    peak = tl.max(best, 2, keep_dims=True)
    runner_up = tl.max(tl.where(best == peak, second, best), 2, keep_dims=True)
    runner_up = tl.where(tl.sum((best == peak).to(tl.int32), 2, keep_dims=True) > 1, peak, runner_up)
    total = order_key(from_order_key(peak) + from_order_key(runner_up))
    total = tl.reshape(tl.broadcast_to(total, best.shape), (ROWS, LANES))

    group = tl.arange(0, LANES)[None, :] // SPAN
    total = tl.where(group < GROUPS, total, _NOTHING)
    for _ in tl.range(TOP_GROUPS, loop_unroll_factor=4):
        leading = total == tl.max(total, 1, keep_dims=True)
        total = tl.where(group == tl.min(tl.where(leading, group, _NO_EXPERT), 1, keep_dims=True), _NOTHING, total)
    # A minimum, so that padding stays below every expert.
    ceiling = tl.where(total == _NOTHING, _NO_EXPERT, order_key(tl.full((1, 1), -float("inf"), tl.float32)))
    kept = ()
    for depth in tl.static_range(len(keys)):
        kept += (tl.minimum(keys[depth], ceiling),)
    return kept


@triton.jit
def _merge_step(keys: tl.tuple, experts: tl.tuple, RUN: tl.constexpr, GAP: tl.constexpr) -> tl.tuple:
    """One layer of Batcher's odd-even network, which merges sorted runs of RUN registers in pairs."""
    for i in tl.static_range(GAP % RUN, len(keys) - GAP):
        if (i - GAP % RUN) // GAP % 2 == 0 and i // (2 * RUN) == (i + GAP) // (2 * RUN):
            a, b, at_a, at_b = keys[i], keys[i + GAP], experts[i], experts[i + GAP]
            # In a merge's first layer the left run still has the lower experts.
            stays = a >= b if GAP == RUN else a + (at_a < at_b).to(tl.int32) > b
            high, low = tl.maximum(a, b), tl.minimum(a, b)
            at_high, at_low = tl.where(stays, at_a, at_b), tl.where(stays, at_b, at_a)
            keys = keys[:i] + (high,) + keys[i + 1 : i + GAP] + (low,) + keys[i + GAP + 1 :]
            experts = experts[:i] + (at_high,) + experts[i + 1 : i + GAP] + (at_low,) + experts[i + GAP + 1 :]
    return keys, experts


@triton.jit
def best_experts(keys: tl.tuple, experts: tl.tuple, TOP_K: tl.constexpr) -> tl.tensor:
    """The experts [ROWS, SLOTS] of the TOP_K largest keys, lowest first among ties. Spare slots hold -1."""
    for level in tl.static_range((len(keys) - 1).bit_length()):
        for step in tl.static_range(level + 1):
            keys, experts = _merge_step(keys, experts, 1 << level, 1 << (level - step))

    slot = tl.arange(0, SLOTS)[None, :]
    chosen = tl.full((keys[0].shape[0], SLOTS), -1, tl.int32)
    keys, experts = keys + (tl.full(keys[0].shape, _NOTHING, tl.int32),), experts + (experts[0],)
    for rank in tl.static_range(TOP_K):
        leading = keys[0] == tl.max(keys[0], 1, keep_dims=True)
        expert = tl.min(tl.where(leading, experts[0], _NO_EXPERT), 1, keep_dims=True)
        chosen = tl.where(slot == rank, expert, chosen)
        # The winner's lane moves up, as far down as the remaining rounds can reach.
        won = experts[0] == expert
        next_keys, next_experts = (), ()
        for depth in tl.static_range(min(len(keys) - 1, TOP_K - 1 - rank)):
            next_keys += (tl.where(won, keys[depth + 1], keys[depth]),)
            next_experts += (tl.where(won, experts[depth + 1], experts[depth]),)
        keys, experts = next_keys + keys[len(keys) - 1 :], next_experts + experts[len(experts) - 1 :]
    return chosen
