"""The gradients of the experts' matrices: leftᵀ·right over each expert's rows. One program sums a whole tile."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import loop_bound, narrow, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.experts_operands import load_rows, load_span, rows_operand, span_rows
from nnkit.kernels.triton.moe.experts_sort import Order
from nnkit.kernels.triton.product_tiles import ProductTile, add_product, own_turns, pieces_of, tile_at
from nnkit.kernels.triton.tiles import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor


@jit_kernel(do_not_specialize=["experts"])
def _experts_outer(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    experts_ptr: tl.tensor,
    experts: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    GROUP: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    PIECE: tl.constexpr = COLUMNS // PIECES
    for turn in tl.range(loop_bound(own_turns(experts * TILES * BLOCKS)) if PERSISTENT else 1, flatten=PERSISTENT):
        work = tl.program_id(0) + turn * tl.num_programs(0)
        span = load_span(experts_ptr, work // (TILES * BLOCKS))
        tile, block = tile_at(work % (TILES * BLOCKS), TILES, BLOCKS, GROUP)
        top, start = tile * ROWS, block * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        # An empty expert takes one step over zeros. Knowing that, the compiler can merge the two loops.
        steps = tl.maximum(tl.cdiv(span[2], DEPTH), 1)
        tl.assume(steps > 0)
        for step in range(loop_bound(steps)):
            done = step * DEPTH
            rows = span_rows(span, done, DEPTH)
            if isinstance(left, tl.tensor):
                # Before Hopper, a load that is transposed afterwards is not pipelined.
                line = top + tl.arange(0, ROWS)[:, None]
                live = tl.reshape(rows[1], (1, DEPTH)) & (line < HEIGHT)
                left_tile = tl.load(left + tl.reshape(rows[0], (1, DEPTH)) * HEIGHT + line, live, other=0.0)
            else:
                left_tile = tl.trans(load_rows(left, span, done, rows, top, HEIGHT, ROWS, HEIGHT))
            right_tile = load_rows(right, span, done, rows, start, WIDTH, COLUMNS, WIDTH)
            total = add_product(total, left_tile, right_tile, PRECISION)
        pieces = pieces_of(total, PIECES)
        for i in tl.static_range(PIECES):
            if isinstance(out, tl.tensor):
                row, column = top + tl.arange(0, ROWS)[:, None], start + i * PIECE + tl.arange(0, PIECE)[None, :]
                matrix_ptr = out + span[0].to(tl.int64) * (HEIGHT * WIDTH)
                store(matrix_ptr + (row * WIDTH + column), pieces[i], (row < HEIGHT) & (column < WIDTH))
            else:
                out.store([span[0], top, start + i * PIECE], tl.reshape(narrow(pieces[i], out.dtype), (1, ROWS, PIECE)))


def outer_product(left: Tensor, right: Tensor, order: Order, out: Tensor, tile: ProductTile) -> None:
    """out [E, M, N] from the sorted rows left [R, M] and right [R, N]."""
    experts, height, width = out.shape
    if out.itemsize > left.itemsize:
        # Float32 gradients under autocast: a piece must fit in the same shared memory.
        tile = tile._replace(pieces=2 * tile.pieces)
    piece = [1, tile.rows, tile.columns // tile.pieces]
    _experts_outer[tile.grid(experts * cdiv(height, tile.rows) * cdiv(width, tile.columns), out.device)](
        rows_operand(left, tile.tma, tile.depth, tile.rows),
        rows_operand(right, tile.tma, tile.depth, tile.columns),
        TensorDescriptor.from_tensor(out, piece) if tile.tma else out,
        order.experts,
        experts,
        height,
        width,
        **tile.turn_options(left),
    )
