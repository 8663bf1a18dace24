"""`_attend_backward` and `_listed_rows` in one kernel for Hopper, so that a token's q and dO are read once.

They are stacked in shared memory, eight heads of q and then the same of dO. One product then gives the scores and
their gradient's first factor, each pair in one thread, and one product gives the keys' rows. Channels are in halves.
"""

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
from nnkit.kernels.triton.attention.keys import (
    LOG2_E,
    factor_gain,
    first_slot,
    open_view,
    ranged_tiles,
    stacked_heads,
    tile_keys,
)
from nnkit.kernels.triton.launch import jit_kernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

_STACKED = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))
_HALF = gl.constexpr(side_by_side(256))
_QUARTER = gl.constexpr(side_by_side(128))


@gluon.jit
def _gather(keys: gl.shared_memory_descriptor, kv_ptr: gl.tensor, key: gl.tensor) -> None:
    for half in gl.static_range(2):
        copy_rows(keys.index(half), kv_ptr + key.to(gl.int64) * 512 + half * 256, key >= 0)
        async_copy.commit_group()


@gluon.jit
def _find_factors(memory: gl.tuple, offset: gl.tensor, scale: float, view: gl.tuple, tile: gl.tensor) -> gl.tensor:
    """Put a tile's factors in shared memory, and return the next tile's keys. `offset` is L or D, row by row."""
    stacked, keys, factors, grad_scores = memory
    pending = gl.zeros([128, 64], gl.float32, _STACKED)
    for half in gl.static_range(2):
        async_copy.wait_group(1 - half)
        barrier()
        left, right = buffer_at(stacked, half, tile), buffer_at(keys, half, tile)
        pending = warpgroup_mma(left, right.permute((1, 0)), pending, use_acc=half > 0, is_async=True)
        if half == 0:
            following = tile_keys(view, tile + 1, gl.arange(0, 64, COPIED_ROWS))
    both = warpgroup_mma_wait(0, (pending,)) * scale - offset[:, None]
    exponent, slope = gl.split(gl.permute(gl.reshape(both, (8, 2, 8, 64)), (0, 2, 3, 1)))
    # A missing key is zeros and its factors are never read, so its share need only be finite.
    shares = gl.exp2(gl.where(exponent > 0, 0.0, exponent * LOG2_E)) * factor_gain(factors.dtype)
    narrow = (shares * slope).to(factors.dtype)
    grad_scores.store(gl.reshape(narrow, (64, 64)))
    factors.store(gl.reshape(gl.permute(gl.join(narrow, shares.to(factors.dtype)), (0, 3, 1, 2)), (128, 64)))
    publish()
    return following


@gluon.jit
def _start_rows(memory: gl.tuple, QUARTER: gl.constexpr, tile: gl.tensor) -> gl.tensor:
    right = buffer_at(memory[0], QUARTER // 2, tile).slice(QUARTER % 2 * 128, 128, dim=1)
    blank = gl.zeros([64, 128], gl.float32, _QUARTER)
    return warpgroup_mma(memory[2].permute((1, 0)), right, blank, use_acc=False, is_async=True)


@gluon.jit
def _store_shuffled(rows_ptr: gl.tensor, rows: gl.tensor) -> None:
    """In the order in which threads hold them, so that each stores 16 bytes without an exchange. See `add_rows`."""
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 32], [8, 0]],
        [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0], [0, 64]],
        [],
        [64, 128],
    )
    rows = gl.reshape(gl.permute(gl.reshape(rows, (64, 4, 4, 4, 2)), (0, 1, 3, 2, 4)), (64, 128))
    row, column = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))
    pointers = rows_ptr + (row[:, None] * 512 + column[None, :])
    gl.store(pointers, gl.convert_layout(rows, LAYOUT, assert_trivial=True), eviction_policy="evict_first")


@jit_kernel(gluon.jit, do_not_specialize=["ranges", "listed", "tokens", "length", "reach", "slots"])
def _attend_backward_on_hopper(
    q_ptr: gl.tensor,
    grad_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    kv_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    grad_q_ptr: gl.tensor,
    grad_sinks_ptr: gl.tensor,
    factors_ptr: gl.tensor,
    ranges_ptr: gl.tensor,
    ranges: int,
    indices_ptr: gl.tensor,
    listed: int,
    tokens: int,
    length: int,
    scale: float,
    reach: int,
    slots: int,
    rows_ptr: gl.tensor,
    ids_ptr: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = q_ptr.dtype.element_ty
    UNDO: gl.constexpr = 1 / factor_gain(DTYPE)
    BLOCKS: gl.constexpr = (HEADS + 63) // 64
    token, first_head = (gl.program_id(0) // BLOCKS).to(gl.int64), gl.program_id(0) % BLOCKS * 64
    first_key = token // tokens * length
    kv_ptr += first_key * 512
    stacked = gl.allocate_shared_memory(DTYPE, [2, 128, 256], SHARED)
    keys = gl.allocate_shared_memory(DTYPE, [2, 64, 256], SHARED)
    factors = gl.allocate_shared_memory(DTYPE, [128, 64], SHARED)
    grad_scores = gl.allocate_shared_memory(DTYPE, [64, 64], SHARED)
    memory = (stacked, keys, factors, grad_scores)

    owner, is_q = stacked_heads(2 * first_head + gl.arange(0, 128, COPIED_ROWS))
    starts = gl.multiple_of(gl.where(is_q, q_ptr, grad_ptr) + (token * HEADS + owner) * 512, 16)
    view, lane = open_view(ranges_ptr, ranges, indices_ptr, listed, length, token, 64), gl.arange(0, 64, COPIED_ROWS)
    key = tile_keys(view, 0, lane)
    for half in gl.static_range(2):
        copy_rows(stacked.index(half), starts + half * 256, owner < HEADS)
    _gather(keys, kv_ptr, key)

    head, row = first_head + lane, token * HEADS + first_head + lane
    offsets, exists = row[:, None] * 512 + gl.arange(0, 512, COPIED_COLUMNS)[None, :], (head < HEADS)[:, None]
    out, grad = gl.load(out_ptr + offsets, exists, other=0.0), gl.load(grad_ptr + offsets, exists, other=0.0)
    lse, sink = gl.load(lse_ptr + row, head < HEADS, other=0.0), gl.load(sinks_ptr + head, head < HEADS, other=0.0)
    tiles = count_tiles(view)
    mean, sink = gl.sum(out.to(gl.float32) * grad.to(gl.float32), 1), sink.to(gl.float32)
    gl.store(grad_sinks_ptr + row, gl.where(sink > -float("inf"), -gl.exp(sink - lse) * mean, 0.0), head < HEADS)
    offset = gl.reshape(gl.permute(gl.reshape(gl.join(lse, mean * scale), (8, 8, 2)), (0, 2, 1)), (128,))
    offset = gl.convert_layout(offset, gl.SliceLayout(1, _STACKED))

    low, high = gl.zeros([64, 256], gl.float32, _HALF), gl.zeros([64, 256], gl.float32, _HALF)
    # Without slots for their factors, the ranges' keys get rows as the listed ones do.
    factored = gl.where(slots > 0, ranged_tiles(view), 0)
    for tile in range(factored):
        key = _find_factors(memory, offset, scale, view, tile)
        low = warpgroup_mma(grad_scores, buffer_at(keys, 0, tile), low, is_async=True)
        high = warpgroup_mma(grad_scores, buffer_at(keys, 1, tile), high, is_async=True)
        by_key = factors.permute((1, 0)).load(COPYING)
        column = 2 * first_head + gl.arange(0, 128, COPIED_COLUMNS)
        slot = token * slots + first_slot(view, tile, ranges, reach, 64) + lane
        gl.store(factors_ptr + slot[:, None] * (BLOCKS * 128) + column[None, :], by_key)
        low, high = warpgroup_mma_wait(0, (low, high))
        barrier()
        _gather(keys, kv_ptr, key)

    first_row = gl.program_id(0).to(gl.int64) * ((listed + 63) // 64 * 64 + gl.where(slots > 0, 0, ranges * reach))
    for tile in range(factored, tiles):
        gl.store(ids_ptr + first_row + lane, first_key + key, key >= 0)
        key = _find_factors(memory, offset, scale, view, tile)
        low = warpgroup_mma(grad_scores, buffer_at(keys, 0, tile), low, is_async=True)
        high = warpgroup_mma(grad_scores, buffer_at(keys, 1, tile), high, is_async=True)
        rows, later = _start_rows(memory, 0, tile), _start_rows(memory, 1, tile)
        low, high = warpgroup_mma_wait(2, (low, high))
        barrier()
        _gather(keys, kv_ptr, key)
        for quarter in gl.static_range(4):
            narrow = (warpgroup_mma_wait(1 if quarter < 3 else 0, (rows,)) * UNDO).to(DTYPE)
            _store_shuffled(rows_ptr + first_row * 512 + quarter * 128, narrow)
            rows = later
            if quarter < 2:
                # Else the assembler puts the stores later, and spills to hold a third product.
                barrier()
                later = _start_rows(memory, quarter + 2, tile)
        first_row += 64
    async_copy.wait_group(0)
    barrier()
    # No copy is under way now. Until here, nothing else may be given their memory.
    stacked._keep_alive()
    keys._keep_alive()
    factors._keep_alive()
    grad_scores._keep_alive()

    pointers = grad_q_ptr + row[:, None] * 512 + gl.arange(0, 256, COPIED_COLUMNS)[None, :]
    gl.store(pointers, gl.convert_layout((low * UNDO).to(DTYPE), COPYING), exists)
    gl.store(pointers + 256, gl.convert_layout((high * UNDO).to(DTYPE), COPYING), exists)
