"""The experts' first product: [gate, up] = gate_up_proj[e]·x, and hidden = weight·SwiGLU(gate, up), by sorted row."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.activation.swiglu import clamped
from nnkit.kernels.triton.device import load, narrow_for_reuse, quick_sigmoid
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.experts_operands import multiply, own_span, span_rows, span_tokens, store_rows, store_span
from nnkit.kernels.triton.moe.experts_sort import Order, load_experts
from nnkit.kernels.triton.moe.experts_tiles import FEW_TOKENS
from nnkit.kernels.triton.product_tiles import ProductTile, halves
from nnkit.kernels.triton.tiles import cdiv, power_of_two


@triton.jit
def _activate(
    total: tl.tensor,
    weight: tl.tensor,
    limit: tl.tensor,
    hidden_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    span: tl.tuple,
    start: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Store the hidden values of a tile [gate, up], and the tile itself if it is to be saved."""
    gate, up = halves(total)
    # Backward sees them rounded, and must find the same ones clamped.
    gate, up = narrow_for_reuse(gate, hidden_ptr.dtype.element_ty), narrow_for_reuse(up, hidden_ptr.dtype.element_ty)
    if pre_ptr is not None:
        store_rows(pre_ptr, span, start, gate, SIZE, 2 * SIZE)
        store_rows(pre_ptr + SIZE, span, start, up, SIZE, 2 * SIZE)
    gate, up = clamped(gate.to(tl.float32), up.to(tl.float32), limit)
    store_rows(hidden_ptr, span, start, gate * quick_sigmoid(gate) * up * weight, SIZE, SIZE)


@jit_kernel(do_not_specialize=["tiles"])
def _experts_up(
    x_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tiles: int,
    limit: float | None,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (2 * SIZE + COLUMNS - 1) // COLUMNS
    span, block = own_span(tiles_ptr, 0, tiles, BLOCKS, GROUP)
    if span[2] > 0:
        start = block * (COLUMNS // 2)
        row, live = span_rows(span, 0, ROWS)
        tokens = span_tokens(owners_ptr, span, ROWS)
        total = multiply(x_ptr, matrices_ptr, span, tokens, start, WIDTH, SIZE, True, 2, COLUMNS, DEPTH, PRECISION)
        weight = load(row_weights_ptr + row, live)
        _activate(total, weight, limit, hidden_ptr, pre_ptr, span, start, SIZE)


@jit_kernel(do_not_specialize=["slots"])
def _experts_up_unsorted(
    x_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    pre_ptr: tl.tensor,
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
        total = multiply(x_ptr, matrices_ptr, span, rows, start, WIDTH, SIZE, True, 2, COLUMNS, DEPTH, PRECISION)
        _activate(total, weight, limit, hidden_ptr, pre_ptr, span, start, SIZE)


def up_product(
    x: Tensor, gate_up_proj: Tensor, order: Order, limit: float | None, pre: Tensor | None, tile: ProductTile
) -> Tensor:
    """The hidden rows [R, n]. `pre` [R, 2n], if given, gets the gate and up values."""
    size, width, tiles = gate_up_proj.shape[1] // 2, x.shape[-1], len(order.tiles)
    hidden = x.new_empty(order.places.numel(), size)
    _experts_up[(tiles * cdiv(2 * size, tile.columns),)](
        *(x, gate_up_proj, hidden, pre, order.owners, order.row_weights, order.tiles, tiles, limit, width, size),
        GROUP=tile.group,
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
) -> tuple[Tensor, Order]:
    """`up_product` for a few tokens, which also finds as much of the order as forward needs."""
    experts, size, width = len(gate_up_proj), gate_up_proj.shape[1] // 2, x.shape[-1]
    slots, top_k = indices.numel(), indices.shape[-1]
    hidden = x.new_empty(slots, size)
    order = Order(x.new_empty(slots // top_k, top_k, dtype=torch.int32), x.new_empty(slots, 3, dtype=torch.int32))
    _experts_up_unsorted[(slots * cdiv(2 * size, tile.columns),)](
        *(x, gate_up_proj, hidden, pre, indices, weights, order.places, order.tiles, slots, limit),
        *(width, size, experts, top_k, power_of_two(FEW_TOKENS * top_k)),
        **tile.options(x),
    )
    return hidden, order
