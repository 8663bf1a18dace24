"""Device functions that the matrix products share: the order of their tiles, and a result in pieces."""

import triton
import triton.language as tl


@triton.constexpr_function
def element_type(dtype: tl.dtype) -> tl.dtype:
    """What a pointer or a descriptor of this dtype holds."""
    return dtype.element_ty if dtype.is_ptr() else dtype


@triton.jit
def tile_at(work: tl.tensor, tiles: tl.tensor, BLOCKS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """The row tile and column block that come `work`-th, when GROUP row tiles pass each block together."""
    lowest = work // (GROUP * BLOCKS) * GROUP
    height = tl.minimum(tiles - lowest, GROUP)
    within = work % (GROUP * BLOCKS)
    return lowest + within % height, within // height


@triton.jit
def own_turns(total: tl.tensor) -> tl.tensor:
    """How many of `total` tiles fall to this program."""
    return tl.cdiv(total - tl.program_id(0), tl.num_programs(0))


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def pieces_of(tile: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """A tile's columns in a power of two of equal runs."""
    if PIECES == 1:
        pieces = (tile,)
    else:
        left, right = halves(tile)
        pieces = pieces_of(left, PIECES // 2) + pieces_of(right, PIECES // 2)
    return pieces
