"""`_attend` for Hopper. Each warpgroup scores half a tile's keys, and sums half the output's channels."""

from nnkit.kernels.triton.attention.hopper_layouts import (
    COPIED_COLUMNS,
    COPIED_ROWS,
    COPYING,
    SHARED,
    barrier,
    buffer_at,
    copy_rows,
    count_tiles,
    publish,
    side_by_side,
)
from nnkit.kernels.triton.attention.keys import LOG2_E, NO_SCORE, open_view, tile_keys
from nnkit.kernels.triton.launch import jit_kernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait


@jit_kernel(gluon.jit, do_not_specialize=["ranges", "listed", "tokens", "length"])
def _attend_on_hopper(
    q_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    ranges_ptr: gl.tensor,
    ranges: int,
    indices_ptr: gl.tensor,
    listed: int,
    tokens: int,
    length: int,
    scale: float,
    HEADS: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = q_ptr.dtype.element_ty
    BLOCKS: gl.constexpr = (HEADS + 63) // 64
    SCORES: gl.constexpr = side_by_side(64)
    OUTPUT: gl.constexpr = side_by_side(512)
    token, first_head = (gl.program_id(0) // BLOCKS).to(gl.int64), gl.program_id(0) % BLOCKS * 64
    kv_ptr += token // tokens * length * 512
    q = gl.allocate_shared_memory(DTYPE, [1, 64, 512], SHARED)
    buffers = gl.allocate_shared_memory(DTYPE, [2, 64, 512], SHARED)
    shared_weights = gl.allocate_shared_memory(DTYPE, [64, 64], SHARED)
    # Added to a tile's scores. Only the threads that copy a key know whether there is one.
    absent = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))

    lane = gl.arange(0, 64, COPIED_ROWS)
    offsets, exists = (token * HEADS + first_head + lane) * 512, first_head + lane < HEADS
    view = open_view(ranges_ptr, ranges, indices_ptr, listed, length, token, 64)
    key = tile_keys(view, 0, lane)
    copy_rows(q.index(0), q_ptr + offsets, exists)
    copy_rows(buffers.index(0), kv_ptr + key.to(gl.int64) * 512, key >= 0)
    async_copy.commit_group()
    tiles = count_tiles(view)

    head = first_head + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
    sink = gl.load(sinks_ptr + head, head < HEADS, other=0.0).to(gl.float32) * LOG2_E
    peak = gl.maximum(sink, NO_SCORE)
    # Summed over the keys only at the end, which spares each step an exchange between the warpgroups.
    masses, total = gl.zeros([64, 64], gl.float32, SCORES), gl.zeros([64, 512], gl.float32, OUTPUT)
    for tile in range(tiles):
        keys = buffers.index(tile % 2)
        absent.store(gl.where(key >= 0, 0.0, -float("inf")))
        key = tile_keys(view, tile + 1, lane)
        async_copy.wait_group(0)
        barrier()
        left, blank = buffer_at(q, 0, tile), gl.zeros_like(masses)
        pending = warpgroup_mma(left, keys.permute((1, 0)), blank, use_acc=False, is_async=True)
        bias = absent.load(gl.SliceLayout(0, SCORES))
        scores = warpgroup_mma_wait(0, (pending,)) * (scale * LOG2_E) + bias[None, :]
        higher = gl.maximum(peak, gl.max(scores, 1))
        weights, fade = gl.exp2(scores - higher[:, None]), gl.exp2(peak - higher)
        shared_weights.store(weights.to(DTYPE))
        peak, masses = higher, masses * fade[:, None] + weights
        total *= gl.convert_layout(fade, gl.SliceLayout(1, OUTPUT), assert_trivial=True)[:, None]
        publish()
        total = warpgroup_mma(shared_weights, keys, total, is_async=True)
        # Not beside the scores' product, which takes all of shared memory's bandwidth.
        if tile + 1 < tiles:
            copy_rows(buffers.index(1 - tile % 2), kv_ptr + key.to(gl.int64) * 512, key >= 0)
        async_copy.commit_group()
        total = warpgroup_mma_wait(0, (total,))
    async_copy.wait_group(0)
    barrier()
    # No copy is under way now. Until here, nothing else may be given their memory.
    q._keep_alive()
    buffers._keep_alive()

    mass = gl.sum(masses, 1) + gl.exp2(sink - peak)
    gl.store(lse_ptr + token * HEADS + head, (peak + gl.log2(mass)) / LOG2_E, head < HEADS)
    total *= gl.convert_layout(gl.where(mass == 0, 0.0, 1 / mass), gl.SliceLayout(1, OUTPUT))[:, None]
    pointers = out_ptr + offsets[:, None] + gl.arange(0, 512, COPIED_COLUMNS)[None, :]
    gl.store(pointers, gl.convert_layout(total.to(DTYPE), COPYING), exists[:, None])
