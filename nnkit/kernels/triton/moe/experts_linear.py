"""Sorted rows times their experts' matrices, with nothing fused: the second product, and the gradient of x's rows."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import loop_bound
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.experts_operands import (
    matrices_operand,
    multiply,
    own_span,
    rows_operand,
    span_rows,
    store_rows,
)
from nnkit.kernels.triton.moe.experts_sort import Order
from nnkit.kernels.triton.product_tiles import ProductTile, own_turns, pieces_of
from nnkit.kernels.triton.tiles import cdiv


@jit_kernel(do_not_specialize=["tiles"])
def _experts_linear(
    source: tl.tensor,
    matrices: tl.tensor,
    target: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_count_ptr: tl.tensor,
    tiles: int,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    GROUP: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (OUTER + COLUMNS - 1) // COLUMNS
    if PERSISTENT:
        tiles = tl.load(tile_count_ptr)
    elif own_span(tiles_ptr, 0, tiles, BLOCKS, GROUP)[0][2] == 0:
        return
    for turn in tl.range(loop_bound(own_turns(tiles * BLOCKS)) if PERSISTENT else 1, flatten=PERSISTENT):
        span, block = own_span(tiles_ptr, turn, tiles, BLOCKS, GROUP)
        start, rows = block * COLUMNS, span_rows(span, 0, ROWS)
        total = multiply(source, matrices, span, rows, start, INNER, OUTER, TRANSPOSED, 1, COLUMNS, DEPTH, PRECISION)
        pieces = pieces_of(total, PIECES)
        for i in tl.static_range(PIECES):
            store_rows(target, span, start + i * (COLUMNS // PIECES), pieces[i], OUTER, OUTER)


def linear_product(rows: Tensor, matrices: Tensor, order: Order, tile: ProductTile, transposed: bool) -> Tensor:
    """rows [R, K] times matrices [E, K, N], or `transposed` [E, N, K]. Rows that no expert has stay unwritten."""
    inner, outer, tiles = rows.shape[1], matrices.shape[1 if transposed else 2], len(order.tiles)
    out = rows.new_empty(len(rows), outer)
    _experts_linear[tile.grid(tiles * cdiv(outer, tile.columns), rows.device)](
        rows_operand(rows, tile.tma, tile.rows, tile.depth),
        matrices_operand(matrices, tile, transposed),
        rows_operand(out, tile.tma, tile.rows, tile.columns // tile.pieces),
        order.tiles,
        order.tile_count,
        tiles,
        inner,
        outer,
        transposed,
        **tile.turn_options(rows),
    )
    return out
