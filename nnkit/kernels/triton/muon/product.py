"""A batched matrix product. Where the result is symmetric, it forms the lower triangle's tiles and mirrors them."""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import loop_bound, narrow
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.product_tiles import ProductTile, add_product, element_type, own_turns, pieces_of, tile_at
from nnkit.kernels.triton.tiles import cdiv, hardware, loop_count
from triton.tools.tensor_descriptor import TensorDescriptor

# On an H100 this is level with cuBLAS on a full product. A fourth stage is slower, and so are square tiles.
_HOPPER = ProductTile(128, 256, 64, 8, 3, group=8, tma=True, persistent=True, pieces=2)
# These fit in 64 KiB.
_MEDIUM = ProductTile(128, 128, 32, 8, group=8)
_SMALL = ProductTile(64, 64, 64, group=8)


def _tile(out: Tensor) -> ProductTile:
    side = min(out.shape[1:])
    if out.itemsize == 4 or side <= 64:
        return _SMALL._replace(depth=16) if out.itemsize == 4 else _SMALL
    return _HOPPER if hardware(out.device).large_shared_memory and side > 128 else _MEDIUM


@triton.jit
def _pointers(
    base: tl.tensor, place: tl.tuple, shape: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FLIPPED: tl.constexpr
) -> tl.tuple:
    """A tile's addresses, and which exist. `place` is (matrix, top, left). FLIPPED matrices lie transposed."""
    row, column = place[1] + tl.arange(0, ROWS)[:, None], place[2] + tl.arange(0, COLUMNS)[None, :]
    within = column.to(tl.int64) * shape[0] + row if FLIPPED else row.to(tl.int64) * shape[1] + column
    return base + place[0].to(tl.int64) * shape[0] * shape[1] + within, (row < shape[0]) & (column < shape[1])


@triton.jit
def _read(
    source: tl.tensor,
    place: tl.tuple,
    shape: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FLIPPED: tl.constexpr,
) -> tl.tensor:
    if isinstance(source, tl.tensor):
        pointers, exists = _pointers(source, place, shape, ROWS, COLUMNS, FLIPPED)
        tile = tl.load(pointers, exists, other=0.0)
    elif FLIPPED:
        tile = tl.trans(tl.reshape(source.load([place[0], place[2], place[1]]), (COLUMNS, ROWS)))
    else:
        tile = tl.reshape(source.load([place[0], place[1], place[2]]), (ROWS, COLUMNS))
    return tile


@triton.jit
def _write(target: tl.tensor, place: tl.tuple, shape: tl.tuple, tile: tl.tensor) -> None:
    if isinstance(target, tl.tensor):
        pointers, exists = _pointers(target, place, shape, tile.shape[0], tile.shape[1], False)
        tl.store(pointers, tile, exists)
    else:
        target.store([place[0], place[1], place[2]], tl.reshape(tile, (1, tile.shape[0], tile.shape[1])))


@triton.jit
def _triangle_tile(work: tl.tensor, RATIO: tl.constexpr) -> tl.tuple:
    """The row tile and column block that come `work`-th, when each row ends with the block on the diagonal."""
    last = ((tl.sqrt_rn((work // RATIO * 8 + 1).to(tl.float32)) - 1) * 0.5).to(tl.int32)
    within = work - last * (last + 1) // 2 * RATIO
    return last * RATIO + within // (last + 1), within % (last + 1)


@jit_kernel(do_not_specialize=["count", "tiles", "steps"])
def _batched_product(
    left: tl.tensor,
    right: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    mirror: tl.tensor,
    count: int,
    tiles: int,
    steps: int,
    height: int,
    width: int,
    depth: int,
    alpha: float,
    beta: float,
    diagonal: float,
    HAS_DIAGONAL: tl.constexpr,
    LEFT_FLIPPED: tl.constexpr,
    RIGHT_FLIPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECES: tl.constexpr,
    GROUP: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    PIECE: tl.constexpr = COLUMNS // PIECES
    # Knowing this, the compiler can merge the two loops.
    tl.assume(steps > 0)
    for turn in tl.range(loop_bound(own_turns(count * tiles)) if PERSISTENT else 1, flatten=PERSISTENT):
        work = tl.program_id(0) + turn * tl.num_programs(0)
        if mirror is None:
            tile, block = tile_at(work % tiles, tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS), GROUP)
        else:
            tile, block = _triangle_tile(work % tiles, COLUMNS // ROWS)
        matrix, top, start = work // tiles, tile * ROWS, block * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            rows = _read(left, (matrix, top, step * DEPTH), (height, depth), ROWS, DEPTH, LEFT_FLIPPED)
            columns = _read(right, (matrix, step * DEPTH, start), (depth, width), DEPTH, COLUMNS, RIGHT_FLIPPED)
            total = add_product(total, rows, columns, PRECISION)
        pieces = pieces_of(total, PIECES)
        for i in tl.static_range(PIECES):
            first, piece = start + i * PIECE, pieces[i] * alpha
            if addend is not None:
                piece += beta * _read(addend, (matrix, top, first), (height, width), ROWS, PIECE, False).to(tl.float32)
            if HAS_DIAGONAL:
                on_diagonal = (top - first) + tl.arange(0, ROWS)[:, None] == tl.arange(0, PIECE)[None, :]
                piece = tl.where(on_diagonal, piece + diagonal, piece)
            rounded = narrow(piece, element_type(out.dtype))
            if mirror is None:
                _write(out, (matrix, top, first), (height, width), rounded)
            else:
                # The two halves may round apart, so each element has one writer. The other writes past the last row,
                # where nothing is stored: Triton 3.6 cannot merge the loops around a branch.
                _write(out, (matrix, tl.where(first < top + ROWS, top, height), first), (height, width), rounded)
                _write(mirror, (matrix, tl.where(first < top, first, height), top), (height, width), tl.trans(rounded))


def _operand(matrices: Tensor, tile: ProductTile, rows: int, columns: int, flipped: bool = False) -> Any:
    if not tile.tma:
        return matrices
    return TensorDescriptor.from_tensor(matrices, [1, columns, rows] if flipped else [1, rows, columns])


def multiply(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    alpha: float,
    *,
    flipped: tuple[bool, bool] = (False, True),
    symmetric: bool = True,
    beta: float = 0.0,
    diagonal: float = 0.0,
) -> None:
    """out = alpha·left·right + beta·left + diagonal·I, for batches whose sides are multiples of 16.

    A `flipped` operand is transposed first.
    """
    (count, height, width), depth = out.shape, left.shape[1 if flipped[0] else 2]
    tile = _tile(out)
    tops, piece = range(0, height, tile.rows), tile.columns // tile.pieces
    tiles = sum(top // tile.columns + 1 for top in tops) if symmetric else len(tops) * cdiv(width, tile.columns)
    # Three TF32 products are nearly as accurate as one in float32, and faster.
    precision = "tf32x3" if out.itemsize == 4 and hardware(out.device).has_tf32 else "ieee"
    _batched_product[tile.grid(count * tiles, out.device)](
        _operand(left, tile, tile.rows, tile.depth, flipped[0]),
        _operand(right, tile, tile.depth, tile.columns, flipped[1]),
        _operand(left, tile, tile.rows, piece) if beta else None,
        _operand(out, tile, tile.rows, piece),
        _operand(out, tile, piece, tile.rows) if symmetric else None,
        *(count, tiles, loop_count(cdiv(depth, tile.depth)), height, width, depth, alpha, beta, diagonal),
        *(diagonal != 0, *flipped),
        **tile.turn_options(out) | {"PRECISION": precision},
    )
