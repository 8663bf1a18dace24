"""What the experts' products share: finding a tile, and moving its operands by pointer or by descriptor.

A span is (expert, first row, count of rows). Rows past the count load as zeros and are not stored.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import narrow
from nnkit.kernels.triton.product_tiles import ProductTile, add_product, element_type, tile_at
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor


def rows_operand(rows: Tensor, tma: bool, *block: int) -> Any:
    """Sorted rows [R, C], for `load_rows` and `store_rows`."""
    return create_ragged_descriptor(rows, list(block)) if tma else rows


def matrices_operand(matrices: Tensor, tile: ProductTile, transposed: bool) -> Any:
    """The experts' weights, for `multiply`."""
    if not tile.tma:
        return matrices
    block = [1, tile.columns, tile.depth] if transposed else [1, tile.depth, tile.columns]
    # A lone expert's stride can be anything, and a descriptor would refuse it.
    return TensorDescriptor.from_tensor(matrices.view(-1).view(matrices.shape), block)


@triton.jit
def load_span(table_ptr: tl.tensor, index: tl.tensor) -> tl.tuple:
    entry_ptr = table_ptr + 3 * index
    return tl.load(entry_ptr), tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)


@triton.jit
def store_span(table_ptr: tl.tensor, index: tl.tensor, span: tl.tuple, mask: tl.tensor) -> None:
    for i in tl.static_range(3):
        tl.store(table_ptr + 3 * index + i, span[i], mask)


@triton.jit
def own_span(
    table_ptr: tl.tensor, turn: tl.tensor, tiles: tl.tensor, BLOCKS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """The span and the column block of this program's turn."""
    tile, block = tile_at(tl.program_id(0) + turn * tl.num_programs(0), tiles, BLOCKS, GROUP)
    return load_span(table_ptr, tile), block


@triton.jit
def span_rows(span: tl.tuple, skipped: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Row numbers [ROWS, 1] from a span's `skipped`-th on, and which of them it holds."""
    within = skipped + tl.arange(0, ROWS)[:, None]
    return (span[1] + within).to(tl.int64), within < span[2]


@triton.jit
def span_tokens(owners_ptr: tl.tensor, span: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """`span_rows`, with each row's token in its place."""
    row, live = span_rows(span, 0, ROWS)
    return tl.load(owners_ptr + row, live, other=0).to(tl.int64), live


@triton.jit
def _columns(start: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Column numbers [1, COLUMNS], and which exist."""
    column = start + tl.arange(0, COLUMNS)[None, :]
    return column, column < WIDTH


@triton.jit
def load_rows(
    source: tl.tensor,
    span: tl.tuple,
    skipped: tl.tensor,
    rows: tl.tuple,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """A tile in its stored dtype. A descriptor finds it by `span` and `skipped`, a pointer by `rows`."""
    if isinstance(source, tl.tensor):
        column, exists = _columns(start, WIDTH, COLUMNS)
        tile = tl.load(source + rows[0] * STRIDE + column, rows[1] & exists, other=0.0)
    else:
        outer, end, row = to_ragged_indices(span[1], span[2], skipped)
        tile = tl.reshape(source.load([outer, end, row, start]), (rows[0].shape[0], COLUMNS))
    return tile


@triton.jit
def store_rows(
    target: tl.tensor, span: tl.tuple, start: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    if tile.dtype == tl.float32:
        tile = narrow(tile, element_type(target.dtype))
    if isinstance(target, tl.tensor):
        row, live = span_rows(span, 0, tile.shape[0])
        column, exists = _columns(start, WIDTH, tile.shape[1])
        tl.store(target + row * STRIDE + column, tile, live & exists)
    else:
        outer, end, row = to_ragged_indices(span[1], span[2], 0)
        target.store([outer, end, row, start], tl.reshape(tile, (1, 1, tile.shape[0], tile.shape[1])))


@triton.jit
def multiply(
    source: tl.tensor,
    matrices: tl.tensor,
    span: tl.tuple,
    rows: tl.tuple,
    start: tl.tensor,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A span's rows [ROWS, INNER] times its expert's matrix, from column `start` on: [ROWS, COLUMNS] in float32.

    The matrices are [E, INNER, OUTER], or TRANSPOSED [E, PARTS, OUTER, INNER]. The same columns of each part
    lie side by side in the result, so that one wide instruction makes them all. A descriptor has one part.
    """
    if isinstance(matrices, tl.tensor):
        index = tl.arange(0, COLUMNS)[None, :]
        column = start + index % (COLUMNS // PARTS)
        exists = column < OUTER
        offset = (index // (COLUMNS // PARTS) * OUTER + column) * INNER if TRANSPOSED else column
        matrix_ptr = matrices + span[0].to(tl.int64) * (PARTS * OUTER * INNER) + offset
    total = tl.zeros((rows[0].shape[0], COLUMNS), tl.float32)
    for step in range((INNER + DEPTH - 1) // DEPTH):
        left = load_rows(source, span, 0, rows, step * DEPTH, INNER, DEPTH, INNER)
        if isinstance(matrices, tl.tensor):
            inner = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            right = tl.load(matrix_ptr + inner * (1 if TRANSPOSED else OUTER), exists & (inner < INNER), other=0.0)
        elif TRANSPOSED:
            right = tl.trans(tl.reshape(matrices.load([span[0], start, step * DEPTH]), (COLUMNS, DEPTH)))
        else:
            right = tl.reshape(matrices.load([span[0], step * DEPTH, start]), (DEPTH, COLUMNS))
        total = add_product(total, left, right, PRECISION)
    return total
