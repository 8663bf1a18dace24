"""What the two Gluon kernels share: tiles of 16 tokens, one a turn, which eight warps copy into rings of buffers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

# Their names differ between versions.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

SHARED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
# Half a warp has a token: eight columns to a thread, or one small value.
BY_TOKEN = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))
LANES = gl.constexpr(gl.BlockedLayout([1, 1], [2, 16], [8, 1], [1, 0]))


@gluon.jit
def numbers(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The row numbers [COUNT, 1] or the column numbers [1, COUNT] of a matrix."""
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.jit
def tile_tokens(turn: gl.tensor, walk: gl.tuple, LAYOUT: gl.constexpr, ROWS: gl.constexpr = 16) -> gl.tuple:
    """This program's tokens [ROWS, 1] in a turn, repeating after 16, and which exist.

    `walk` is the number of turns and of tokens. A turn before the first or after the last has none.
    """
    # Last tokens first: the kernel before ended with them and the next starts with the first, so both hit L2.
    tile = (walk[0] - 1 - turn) * gl.num_programs(1) + gl.program_id(1)
    token = tile.to(gl.int64) * 16 + numbers(ROWS, 0, LAYOUT) % 16
    return token, token.to(gl.uint64) < walk[1].to(gl.uint64)


@gluon.jit
def _offsets(
    turn: gl.tensor, walk: gl.tuple, ROWS: gl.constexpr, COLUMNS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tuple:
    """Where a turn's tile lies in [T, ROWS / 16, WIDTH], with one stream below the other, and which rows exist."""
    token, live = tile_tokens(turn, walk, BY_TOKEN, ROWS)
    column = gl.program_id(0) * COLUMNS + numbers(COLUMNS, 1, BY_TOKEN)
    return (token * (ROWS // 16) + numbers(ROWS, 0, BY_TOKEN) // 16) * WIDTH + column, live


@gluon.jit
def in_ring(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.index((turn + ring.shape[0]) % ring.shape[0])


@gluon.jit
def copy_tile(
    ring: gl.shared_memory_descriptor, source_ptr: gl.tensor, turn: gl.tensor, walk: gl.tuple, WIDTH: gl.constexpr
) -> None:
    """Start copying a turn's tile. Tokens that do not exist become zeros."""
    # The copy would not convert.
    gl.static_assert(source_ptr.dtype.element_ty == ring.dtype)
    offsets, live = _offsets(turn, walk, ring.shape[1], ring.shape[2], WIDTH)
    _start_copy(in_ring(ring, turn), source_ptr + offsets, live)


@gluon.jit
def store_tile(target_ptr: gl.tensor, tile: gl.tensor, turn: gl.tensor, walk: gl.tuple, WIDTH: gl.constexpr) -> None:
    offsets, live = _offsets(turn, walk, tile.shape[0], tile.shape[1], WIDTH)
    gl.store(target_ptr + offsets, tile, live)


@gluon.jit
def load_wide(tile: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A bfloat16 tile as float32. The compiler would take three instructions for each pair."""
    code: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return gl.inline_asm_elementwise(code, "=&r,=r,r", [tile.load(LAYOUT)], gl.float32, True, 2)


@gluon.jit
def load_streams(tile: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tuple:
    streams = ()
    for i in gl.static_range(4):
        streams += (load_wide(tile.slice(16 * i, 16), LAYOUT),)
    return streams


@gluon.jit
def stacked(tiles: gl.tuple) -> gl.tensor:
    """Four tiles, one below the other."""
    joined = gl.join(gl.join(tiles[0], tiles[2]), gl.join(tiles[1], tiles[3]))
    return gl.reshape(gl.permute(joined, (2, 3, 0, 1)), (4 * joined.shape[0], joined.shape[1]))
