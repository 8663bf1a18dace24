"""The gradients of the experts' matrices: tokensᵀ·rows over each expert's rows. One program sums a whole tile."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import admit_neighbour, loop_bound, narrow, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.experts_operands import load_rows, load_span, rows_operand, span_rows
from nnkit.kernels.triton.product_tiles import ProductTile, add_product, own_turns, pieces_of, tile_at
from nnkit.kernels.triton.tiles import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _load_owners(owners_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, DEPTH)[None, :]
    return tl.load(owners_ptr + first + within, within < count, other=0)


@triton.jit
def _store_piece(
    out: tl.tensor,
    expert: tl.tensor,
    top: tl.tensor,
    start: tl.tensor,
    piece: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if isinstance(out, tl.tensor):
        row, column = top + tl.arange(0, piece.shape[0])[:, None], start + tl.arange(0, piece.shape[1])[None, :]
        matrix_ptr = out + expert.to(tl.int64) * (HEIGHT * WIDTH)
        store(matrix_ptr + (row * WIDTH + column), piece, (row < HEIGHT) & (column < WIDTH))
    else:
        out.store([expert, top, start], tl.reshape(narrow(piece, out.dtype), (1, piece.shape[0], piece.shape[1])))


@jit_kernel(do_not_specialize=["experts"])
def _experts_outer(
    tokens_ptr: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    owners_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    experts: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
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
    admit_neighbour()
    # Each step loads the next one's owners. If it loaded its own, the compiler would halve the pipeline to hide them.
    opening = load_span(experts_ptr, tl.program_id(0) // (TILES * BLOCKS))
    owners = _load_owners(owners_ptr, opening[1], opening[2], DEPTH)
    for turn in tl.range(loop_bound(own_turns(experts * TILES * BLOCKS)) if PERSISTENT else 1, flatten=PERSISTENT):
        work = tl.program_id(0) + turn * tl.num_programs(0)
        span = load_span(experts_ptr, work // (TILES * BLOCKS))
        following = load_span(experts_ptr, tl.minimum((work + tl.num_programs(0)) // (TILES * BLOCKS), experts - 1))
        tile, block = tile_at(work % (TILES * BLOCKS), TILES, BLOCKS, GROUP)
        top, start = tile * ROWS, block * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        # An empty expert takes one step over zeros. Knowing that, the compiler can merge the two loops.
        steps = tl.maximum(tl.cdiv(span[2], DEPTH), 1)
        tl.assume(steps > 0)
        for step in range(loop_bound(steps)):
            done = step * DEPTH
            # Before Hopper, a load that is transposed afterwards is not pipelined.
            line, live = top + tl.arange(0, ROWS)[:, None], done + tl.arange(0, DEPTH)[None, :] < span[2]
            if HEIGHT % ROWS:
                live = live & (line < HEIGHT)
            left = tl.load(tokens_ptr + owners.to(tl.int64) * HEIGHT + line, live, other=0.0)
            first = tl.where(step == steps - 1, following[1], span[1] + done + DEPTH)
            count = tl.where(step == steps - 1, following[2], span[2] - done - DEPTH)
            owners = _load_owners(owners_ptr, first, count, DEPTH)
            right = load_rows(source, span, done, span_rows(span, done, DEPTH), start, WIDTH, COLUMNS, WIDTH)
            total = add_product(total, left, right, PRECISION)
        pieces = pieces_of(total, PIECES)
        for i in tl.static_range(PIECES):
            if TRANSPOSED:
                _store_piece(out, span[0], start + i * (COLUMNS // PIECES), top, tl.trans(pieces[i]), WIDTH, HEIGHT)
            else:
                _store_piece(out, span[0], top, start + i * (COLUMNS // PIECES), pieces[i], HEIGHT, WIDTH)


def outer_product(
    tokens: Tensor, rows: Tensor, owners: Tensor, spans: Tensor, out: Tensor, tile: ProductTile, transposed: bool
) -> None:
    """out [E, M, N], or `transposed` [E, N, M], from the sorted rows [R, N] and their `owners` among tokens [T, M].

    `spans` are the experts'. The tokens are always the tile's short side, which halves what is gathered.
    """
    experts, height, width = len(out), tokens.shape[-1], rows.shape[1]
    if out.itemsize > rows.itemsize:
        # Float32 gradients under autocast: a piece must fit in the same shared memory.
        tile = tile._replace(pieces=2 * tile.pieces)
    piece = [tile.rows, tile.columns // tile.pieces][:: -1 if transposed else 1]
    _experts_outer[tile.grid(experts * cdiv(height, tile.rows) * cdiv(width, tile.columns), out.device)](
        tokens,
        rows_operand(rows, tile.tma, tile.depth, tile.columns),
        TensorDescriptor.from_tensor(out, [1, *piece]) if tile.tma else out,
        owners,
        spans,
        experts,
        height,
        width,
        transposed,
        **tile.turn_options(rows),
    )
