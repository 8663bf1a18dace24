"""What the two Gluon kernels share: layouts for two warpgroups, and the gather of a tile of keys."""

from nnkit.kernels.triton.attention.keys import last_listed, ranged_tiles
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

# Their names differ between versions.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
# A warp copies 128 bytes of each of four rows.
COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
COPIED_ROWS = gl.constexpr(gl.SliceLayout(1, COPYING.value))
COPIED_COLUMNS = gl.constexpr(gl.SliceLayout(0, COPYING.value))


@gluon.constexpr_function
def side_by_side(columns: int) -> gl.NVMMADistributedLayout:
    """A product of 64 rows, of which each warpgroup makes half the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def copy_rows(target: gl.shared_memory_descriptor, starts: gl.tensor, exists: gl.tensor) -> None:
    """Start copying the rows at these pointers. The others become zeros."""
    column = gl.arange(0, target.shape[1], COPIED_COLUMNS)
    _start_copy(target, starts[:, None] + column[None, :], exists[:, None])


@gluon.jit
def buffer_at(buffers: gl.shared_memory_descriptor, index: int, tile: gl.tensor) -> gl.shared_memory_descriptor:
    """`buffers.index(index)`, as if it changed with the tile. Else each product's address would hold a register."""
    return buffers.index(index + (tile >> 30))


@gluon.jit
def publish() -> None:
    """Let both warpgroups' products read what each thread has put in shared memory."""
    fence_async_shared()
    barrier()


@gluon.jit
def count_tiles(view: gl.tuple) -> gl.tensor:
    lane = gl.arange(0, 512, gl.BlockedLayout([2], [32], [8], [0]))
    return ranged_tiles(view) + (gl.max(last_listed(view[2], lane, view[3], view[4]), 0) + 64) // 64
