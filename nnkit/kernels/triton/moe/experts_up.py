"""The experts' first product: [gate, up] = gate_up_proj[e]·x, and hidden = weight·SwiGLU(gate, up), by sorted row."""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, load, narrow_for_reuse
from nnkit.kernels.triton.launch import cdiv, power_of_two
from nnkit.kernels.triton.moe.experts_operands import (
    element_type,
    halves,
    loop_bound,
    matrices_operand,
    multiply,
    own_span,
    own_turns,
    pieces_of,
    rows_operand,
    source_rows,
    span_rows,
    store_rows,
    store_span,
)
from nnkit.kernels.triton.moe.experts_rows import spread_tokens
from nnkit.kernels.triton.moe.experts_sort import Plan, load_experts
from nnkit.kernels.triton.moe.experts_tiles import FEW_TOKENS, ProductTile
from triton.language import target_info


@triton.jit
def clamped(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tuple:
    if limit is not None:
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
    return gate, up


@triton.jit
def quick_sigmoid(logit: tl.tensor) -> tl.tensor:
    """The tensor cores idle during an epilogue. Flushing subnormals takes this from 12 instructions to 4."""
    if not INTERPRETED and target_info.is_cuda():
        code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        result = tl.inline_asm_elementwise(code, "=f,f", [logit * -1.4426950408889634], tl.float32, True, 1)
    else:
        result = tl.sigmoid(logit)
    return result


@triton.jit
def _activate(
    total: tl.tensor,
    weight: tl.tensor,
    limit: tl.tensor,
    targets: tl.tuple,
    span: tl.tuple,
    start: tl.tensor,
    SIZE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Store the hidden values of a tile [gate, up], and the tile itself if it has targets."""
    DTYPE: tl.constexpr = element_type(targets[0].dtype)
    gates, ups = halves(total)
    gates, ups = pieces_of(gates, PIECES), pieces_of(ups, PIECES)
    for i in tl.static_range(PIECES):
        column = start + i * gates[i].shape[1]
        # Backward sees them rounded, and must find the same ones clamped.
        gate, up = narrow_for_reuse(gates[i], DTYPE), narrow_for_reuse(ups[i], DTYPE)
        if len(targets) > 1:
            store_rows(targets[1], span, column, gate, SIZE, 2 * SIZE)
            store_rows(targets[2], span, column, up, SIZE, 2 * SIZE)
        gate, up = clamped(gate.to(tl.float32), up.to(tl.float32), limit)
        store_rows(targets[0], span, column, gate * quick_sigmoid(gate) * up * weight, SIZE, SIZE)


@triton.jit(do_not_specialize=["tiles"])
def _experts_up(
    x: tl.tensor,
    matrices: tl.tensor,
    hidden: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    owners_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_count_ptr: tl.tensor,
    tiles: int,
    limit: float | None,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    GROUP: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (2 * SIZE + COLUMNS - 1) // COLUMNS
    if PERSISTENT:
        tiles = tl.load(tile_count_ptr)
    elif own_span(tiles_ptr, 0, tiles, BLOCKS, GROUP)[0][2] == 0:
        return
    for turn in tl.range(loop_bound(own_turns(tiles * BLOCKS)) if PERSISTENT else 1, flatten=PERSISTENT):
        span, block = own_span(tiles_ptr, turn, tiles, BLOCKS, GROUP)
        start = block * (COLUMNS // 2)
        rows = source_rows(owners_ptr, span, 0, ROWS)
        total = multiply(x, matrices, span, rows, start, WIDTH, SIZE, True, 2, COLUMNS, DEPTH, PRECISION)
        row, live = span_rows(span, 0, ROWS)
        weight = load(row_weights_ptr + row, live)
        _activate(total, weight, limit, (hidden,) if gate is None else (hidden, gate, up), span, start, SIZE, PIECES)


@triton.jit(do_not_specialize=["slots"])
def _experts_up_unsorted(
    x_ptr: tl.tensor,
    matrices: tl.tensor,
    hidden: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    indices_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    places_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    slots: int,
    limit: float | None,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each slot has programs, which count their way to its row. Those of a tile's first row do the tile."""
    BLOCKS: tl.constexpr = (2 * SIZE + COLUMNS - 1) // COLUMNS
    slot, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    other = tl.arange(0, SLOTS)
    expert, chosen = load_experts(indices_ptr, slot, slots, EXPERTS), load_experts(indices_ptr, other, slots, EXPERTS)
    same = (chosen == expert).to(tl.int32)
    rank = tl.sum(tl.where(other < slot, same, 0))
    first = tl.sum((chosen < expert).to(tl.int32)) + rank
    count = tl.where(expert < EXPERTS, tl.where(rank % ROWS == 0, tl.minimum(tl.sum(same) - rank, ROWS), 0), 0)
    span = (expert, first, count)
    if block == 0:
        tl.store(places_ptr + slot, tl.where(expert < EXPERTS, first, -1))
        store_span(tiles_ptr, slot, span, None)
    if count > 0:
        within = tl.arange(0, ROWS)[:, None]
        # The slot of rank r comes after all those where the running count is at most r.
        member = tl.sum((tl.cumsum(same, 0)[None, :] <= rank + within).to(tl.int32), 1, keep_dims=True)
        start, live = block * (COLUMNS // 2), within < count
        weight = load(weights_ptr + member, live)
        rows = (member // TOP_K, live)
        total = multiply(x_ptr, matrices, span, rows, start, WIDTH, SIZE, True, 2, COLUMNS, DEPTH, PRECISION)
        _activate(total, weight, limit, (hidden,) if gate is None else (hidden, gate, up), span, start, SIZE, PIECES)


def _targets(hidden: Tensor, pre: Tensor | None, tile: ProductTile) -> list[Any]:
    parts = (None, None) if pre is None else pre.chunk(2, 1)
    return [
        rows_operand(each, tile.tma_stores, tile.rows, tile.columns // 2 // tile.pieces) for each in (hidden, *parts)
    ]


def up_product(
    x: Tensor, gate_up_proj: Tensor, plan: Plan, limit: float | None, pre: Tensor | None, tile: ProductTile
) -> Tensor:
    """The hidden rows [R, n]. `pre` [R, 2n], if given, gets the gate and up values."""
    size, width, tiles = gate_up_proj.shape[1] // 2, x.shape[-1], len(plan.tiles)
    hidden = x.new_empty(plan.places.numel(), size)
    source = rows_operand(spread_tokens(x, plan.places), tile.tma_loads, tile.rows, tile.depth) if tile.spread else x
    _experts_up[tile.grid(tiles * cdiv(2 * size, tile.columns), x.device)](
        source,
        matrices_operand(gate_up_proj, tile, transposed=True, parts=2),
        *_targets(hidden, pre, tile),
        None if tile.spread else plan.owners,
        plan.row_weights,
        plan.tiles,
        plan.tile_count,
        tiles,
        limit,
        width,
        size,
        **tile.options(x),
    )
    return hidden


def up_product_unsorted(
    x: Tensor,
    gate_up_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    limit: float | None,
    pre: Tensor | None,
    tile: ProductTile,
) -> tuple[Tensor, Plan]:
    """`up_product` for a few tokens, which also finds as much of the plan as forward needs."""
    experts, size, width = len(gate_up_proj), gate_up_proj.shape[1] // 2, x.shape[-1]
    slots, top_k = indices.numel(), indices.shape[-1]
    hidden = x.new_empty(slots, size)
    plan = Plan(x.new_empty(slots // top_k, top_k, dtype=torch.int32), x.new_empty(slots, 3, dtype=torch.int32))
    options = tile.options(x)
    del options["GROUP"], options["PERSISTENT"]
    _experts_up_unsorted[(slots * cdiv(2 * size, tile.columns),)](
        x,
        matrices_operand(gate_up_proj, tile, transposed=True, parts=2),
        *_targets(hidden, pre, tile),
        indices,
        weights,
        plan.places,
        plan.tiles,
        slots,
        limit,
        width,
        size,
        experts,
        top_k,
        power_of_two(FEW_TOKENS * top_k),
        **options,
    )
    return hidden, plan
