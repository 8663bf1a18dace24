"""`_project` and the mix by pre, in one read of the streams.

A program keeps 256 columns of fn in registers, a warp 32 of them, and walks over the tokens. It pins its share of a
tile's sums on the board, and keeps the tile in shared memory for LAG turns. By then the other shares are there.
A share has five sums for each token: those of pre's rows, then that of the squares.
"""

from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.board import await_sum, peek, pin
from nnkit.kernels.triton.mhc.gates import pre_gate
from nnkit.kernels.triton.mhc.hopper_tiles import (
    BY_TOKEN,
    LANES,
    SHARED,
    barrier,
    copy_tile,
    in_ring,
    load_streams,
    load_wide,
    numbers,
    stacked,
    store_tile,
    tile_tokens,
)
from nnkit.kernels.triton.mhc.products import split_wide
from nnkit.kernels.triton.mhc.streams import next_stream, weighted_sum
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

# Products [warp, token, slot], each over that warp's columns.
_PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [8, 1, 1], [1, 16, 8]))
# The same, where a thread has all the warps' products for its slots.
_GATHERED = gl.constexpr(gl.BlockedLayout([8, 1, 1], [1, 2, 16], [1, 8, 1], [2, 1, 0]))


@gluon.constexpr_function
def _fragments(rows: int) -> gl.DistributedLinearLayout:
    """A tile [8 or 16, 256] in the registers where the tensor cores want it, with 32 columns to a warp."""
    registers = [each for each in ([0, 1], [8, 0], [0, 8], [0, 16]) if each[0] < rows]
    lanes, warps = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], [[0, 32], [0, 64], [0, 128]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, 256])


@gluon.jit
def _operand(tile: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    """Such a tile as the left or right operand of a product for each warp. No value leaves its thread."""
    by_warp = gl.permute(gl.reshape(tile, (tile.shape[0], 8, 32)), (1, 0, 2) if SIDE == 0 else (1, 2, 0))
    return gl.convert_layout(by_warp, gl.DotOperandLayout(SIDE, _PRODUCTS, 2), assert_trivial=True)


@gluon.jit
def _load_fn(fn_ptr: gl.tensor, WIDTH: gl.constexpr, MIXES: gl.constexpr) -> gl.tuple:
    """For each 8 rows and each stream, the two bfloat16 halves of this program's columns."""
    column, halves = gl.program_id(0) * 256 + numbers(256, 1, _fragments(8)), ()
    for first in gl.static_range(0, MIXES, 8):
        mix = first + numbers(8, 0, _fragments(8))
        for i in gl.static_range(4):
            fn = gl.load(fn_ptr + (mix * 4 + i) * WIDTH + column, mix < MIXES, other=0.0)
            low, high = split_wide(fn, gl.bfloat16)
            halves += (_operand(low, 1), _operand(high, 1))
    return halves


@gluon.jit
def _slots(COUNT: gl.constexpr) -> gl.tensor:
    return numbers(COUNT, 1, gl.SliceLayout(1, _PRODUCTS))[:, None, :]


@gluon.jit
def _warp_sums(tile: gl.shared_memory_descriptor, fn: gl.tuple, MIXES: gl.constexpr) -> gl.tensor:
    """A tile's projection [warp, token, slot], with the sum of its squares in slot MIXES."""
    # The squares are its diagonal, for an eighth of the instructions.
    gram, left = gl.zeros([8, 16, 16], gl.float32, _PRODUCTS), ()
    for i in gl.static_range(4):
        x = tile.slice(16 * i, 16).load(_fragments(16))
        left += (_operand(x, 0),)
        gram = mma_v2(left[i], _operand(x, 1), gram)
    parts: gl.tuple = ()
    for first in gl.static_range(0, MIXES, 8):
        products = gl.zeros([8, 16, 8], gl.float32, _PRODUCTS)
        for half in gl.static_range(8):
            products = mma_v2(left[half // 2], fn[first + half], products)
        parts += (products,)
    if MIXES > 8:
        # The fourth only makes room for the squares.
        joined = gl.permute(gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[2])), (0, 1, 3, 4, 2))
        products = gl.convert_layout(gl.reshape(joined, (8, 16, 32)), _PRODUCTS, assert_trivial=True)
    token = numbers(16, 1, gl.SliceLayout(2, _PRODUCTS))[:, :, None]
    squares = gl.sum(gl.where(token == _slots(16), gram, 0.0), 2)
    return gl.where(_slots(products.shape[2]) == MIXES, squares[:, :, None], products)


@gluon.jit
def _from_lane(values: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    return gl.gather(values, gl.full([16, 1], LANE, gl.int32, LANES), 1)


@gluon.jit
def _factors(values: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """The values of each token's first lanes, as factors for its tile."""
    each = ()
    for i in gl.static_range(COUNT):
        each += (gl.convert_layout(_from_lane(values, i), BY_TOKEN, assert_trivial=True),)
    return each


@gluon.jit
def _load_update(post_ptr: gl.tensor, comb_ptr: gl.tensor, turn: gl.tensor, walk: gl.tuple) -> gl.tuple:
    token, live = tile_tokens(turn, walk, LANES)
    lane = numbers(16, 1, LANES)
    post = gl.load(post_ptr + token * 4 + lane % 4, live, other=0.0)
    return post, gl.load(comb_ptr + token * 16 + lane, live, other=0.0)


@gluon.jit
def _updated(tile: gl.shared_memory_descriptor, y_tile: gl.shared_memory_descriptor, update: gl.tuple) -> gl.tensor:
    """mhc_post of a tile."""
    before, y = load_streams(tile, BY_TOKEN), load_wide(y_tile, BY_TOKEN)
    post, comb, x = _factors(update[0], 4), _factors(update[1], 16), ()
    for j in gl.static_range(4):
        x += (next_stream(y, before, post, comb, j).to(gl.bfloat16),)
    return gl.convert_layout(stacked(x), BY_TOKEN, assert_trivial=True)


@jit_kernel(gluon.jit, do_not_specialize=["tokens", "mixed_tokens", "turns"])
def _project_and_mix_on_hopper(
    x_ptr: gl.tensor,
    fn_ptr: gl.tensor,
    scale_ptr: gl.tensor,
    base_ptr: gl.tensor,
    partials_ptr: gl.tensor,
    board_ptr: gl.tensor,
    mixed_ptr: gl.tensor,
    y_ptr: gl.tensor,
    before_ptr: gl.tensor,
    post_ptr: gl.tensor,
    comb_ptr: gl.tensor,
    tokens: int,
    mixed_tokens: int,
    turns: int,
    eps: float,
    norm_eps: float,
    WIDTH: gl.constexpr,
    MIXES: gl.constexpr,
) -> None:
    SPLITS: gl.constexpr = WIDTH // 256
    # The tiles on their way, as many as shared memory allows, and those that wait for the board.
    AHEAD: gl.constexpr = 3 if y_ptr is None else 2
    LAG: gl.constexpr = 2
    walk, mixed_walk = (turns, tokens), (turns, mixed_tokens)
    ring = gl.allocate_shared_memory(gl.bfloat16, [AHEAD + 1 + LAG, 64, 256], SHARED)
    source_ptr = x_ptr if y_ptr is None else before_ptr
    if y_ptr is not None:
        ys = gl.allocate_shared_memory(gl.bfloat16, [AHEAD + 1, 16, 256], SHARED)
        update = _load_update(post_ptr, comb_ptr, 0, walk)
    for first in gl.static_range(AHEAD):
        copy_tile(ring, source_ptr, first, walk, WIDTH)
        if y_ptr is not None:
            copy_tile(ys, y_ptr, first, walk, WIDTH)
        async_copy.commit_group()
    fn, lane = _load_fn(fn_ptr, WIDTH, MIXES), numbers(16, 1, LANES)
    scale, base = gl.load(scale_ptr), gl.load(base_ptr + lane, lane < 4, other=0.0)

    for turn in range(turns + gl.where(mixed_tokens > 0, LAG, 0)):
        async_copy.wait_group(AHEAD - 1)
        # The barrier keeps these loads ahead of the copies, behind which they would queue.
        old, known = tile_tokens(turn - LAG, mixed_walk, LANES)
        shares = board_ptr + old * (SPLITS * 5) + lane
        seen = peek(shares, known & (lane < 5), SPLITS, 5)
        barrier()
        copy_tile(ring, source_ptr, turn + AHEAD, walk, WIDTH)
        if y_ptr is not None:
            copy_tile(ys, y_ptr, turn + AHEAD, walk, WIDTH)
        async_copy.commit_group()

        if turn < turns:
            if y_ptr is not None:
                x = _updated(in_ring(ring, turn), in_ring(ys, turn), update)
                update = _load_update(post_ptr, comb_ptr, turn + 1, walk)
                in_ring(ring, turn).store(x)
                store_tile(x_ptr, x, turn, walk, WIDTH)
                barrier()

            by_warp = _warp_sums(in_ring(ring, turn), fn, MIXES)
            sums = gl.convert_layout(gl.sum(gl.convert_layout(by_warp, _GATHERED), 0), LANES, assert_trivial=True)
            token, live = tile_tokens(turn, walk, LANES)
            share, slot = token * SPLITS + gl.program_id(0), numbers(sums.shape[1], 1, LANES)
            is_pinned = tile_tokens(turn, mixed_walk, LANES)[1] & ((slot < 4) | (slot == MIXES))
            pin(board_ptr + share * 5 + gl.minimum(slot, 4), sums, is_pinned)
            gl.store(partials_ptr + share * (MIXES + 1) + slot, sums, live & (slot <= MIXES))

        totals = await_sum(seen, shares, 5)
        gates = pre_gate(totals, _from_lane(totals, 4), scale, base, eps, norm_eps, 4 * WIDTH)
        mixed = weighted_sum(_factors(gates, 4), load_streams(in_ring(ring, turn - LAG), BY_TOKEN))
        store_tile(mixed_ptr, mixed.to(gl.bfloat16), turn - LAG, mixed_walk, WIDTH)
    async_copy.wait_group(0)
    # No copy is under way now. Until here, nothing else may be given their memory.
    ring._keep_alive()
    if y_ptr is not None:
        ys._keep_alive()
