"""`_project_backward` with the gradient of pre, in one read of the streams. A head has no comb and no grad_out.

That gradient is ⟨grad_mixed, xᵢ⟩ over a whole token, and a program has 128 columns. So it pins its share of a tile's
dots on the board, and keeps the tile in shared memory for LAG turns. By then the other shares are there.
Each turn ends by putting the small values of the next tile to finish into tables, where every warp can read them.
"""

from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.board import await_sum, peek, pin
from nnkit.kernels.triton.mhc.gates import sigmoid_slope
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
from nnkit.kernels.triton.mhc.streams import add_unmixed, quarters
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

# The gradient of x [token, column], and that of fn [column, mix].
_GRAD_X = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 8], [16, 8]))
_GRAD_FN = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [8, 1], [16, 8]))
# Four values of a token, in each thread that has the token in _GRAD_X.
_FOURS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]], [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]], [[0, 0]] * 3, [], [16, 4]
    )
)


@gluon.jit
def _exchanged(values: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """What the lane holds whose number differs in that bit."""
    code: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    bits = gl.inline_asm_elementwise(code, "=r,r,r", [values.to(gl.int32, bitcast=True), BIT], gl.int32, False, 1)
    return bits.to(gl.float32, bitcast=True)


@gluon.jit
def _sum_four(values: gl.tensor, APART: gl.constexpr) -> gl.tensor:
    """The sum over each four lanes that lie so far apart."""
    values += _exchanged(values, APART)
    return values + _exchanged(values, 2 * APART)


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.reshape(gl.permute(gl.join(left, right), (0, 2, 1)), (16, 32))


@gluon.jit
def _dots(tile: gl.shared_memory_descriptor, grad_tile: gl.shared_memory_descriptor, lane: gl.tensor) -> gl.tensor:
    """⟨grad_mixed, xᵢ⟩ of a tile, in the lanes whose number is i modulo 4."""
    grad, x = load_wide(grad_tile, BY_TOKEN), load_streams(tile, BY_TOKEN)
    dots: gl.tuple = ()
    for i in gl.static_range(4):
        dots += (gl.convert_layout(gl.sum(gl.reshape(grad * x[i], (16, 16, 8)), 2), LANES, assert_trivial=True),)
    # As in `store_many_dots`, a lane hands half of its dots to a partner.
    odd, upper = lane % 2 == 1, lane % 4 >= 2
    first = gl.where(odd, dots[1], dots[0]) + _exchanged(gl.where(odd, dots[0], dots[1]), 1)
    second = gl.where(odd, dots[3], dots[2]) + _exchanged(gl.where(odd, dots[2], dots[3]), 1)
    return _sum_four(gl.where(upper, second, first) + _exchanged(gl.where(upper, first, second), 2), 4)


@gluon.jit
def _table(DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A row for each token, swizzled so that 16 bytes of each of eight rows share no bank."""
    VECTOR: gl.constexpr = 128 // DTYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(VECTOR, 8 * VECTOR // COLUMNS, COLUMNS // VECTOR, [1, 0])
    return gl.allocate_shared_memory(DTYPE, [16, COLUMNS], LAYOUT)


@gluon.jit
def _four(table: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.tuple:
    """Four columns of a table, as factors for a tile."""
    columns, factors = quarters(gl.reshape(table.slice(FIRST, 4, 1).load(_FOURS), (16, 1, 2, 2))), ()
    for i in gl.static_range(4):
        column = gl.convert_layout(gl.reshape(columns[i], (16,)), gl.SliceLayout(1, _GRAD_X), assert_trivial=True)
        factors += (column[:, None],)
    return factors


@gluon.jit
def _finish_tile(rings: gl.tuple, turn: gl.tensor, tables: gl.tuple, fn: gl.tuple, grad_fn: gl.tuple) -> gl.tuple:
    """A turn's tile of the gradient of x, and `grad_fn` with that tile added."""
    whole, lows, highs, factors = tables
    grad_projection = whole.load(gl.DotOperandLayout(0, _GRAD_X, 1))
    low, high = lows.load(gl.DotOperandLayout(1, _GRAD_FN, 2)), highs.load(gl.DotOperandLayout(1, _GRAD_FN, 2))
    grad_mixed, pre, x_factor = load_wide(in_ring(rings[1], turn), _GRAD_X), _four(factors, 16), _four(factors, 20)[0]
    if len(rings) == 3:
        grad_out = load_streams(in_ring(rings[2], turn), _GRAD_X)
    grad_x, updated = (), ()
    for i in gl.static_range(4):
        x = in_ring(rings[0], turn).slice(16 * i, 16)
        total = gl.fma(x_factor, load_wide(x, _GRAD_X), pre[i] * grad_mixed)
        if len(rings) == 3:
            total = add_unmixed(total, grad_out, _four(factors, 4 * i), 0)
        grad_x += (mma_v2(grad_projection, fn[i], total, "tf32").to(gl.bfloat16),)
        across = x.permute((1, 0)).load(gl.DotOperandLayout(0, _GRAD_FN, 2))
        updated += (mma_v2(across, high, mma_v2(across, low, grad_fn[i])),)
    return stacked(grad_x), updated


@gluon.jit
def _copy_tiles(
    rings: gl.tuple, sources: gl.tuple, turn: gl.tensor, walk: gl.tuple, LAG: gl.constexpr, WIDTH: gl.constexpr
) -> None:
    """Start copying what a turn needs: x and grad_mixed for its dots, and grad_out for the tile that it finishes."""
    for i in gl.static_range(len(rings)):
        copy_tile(rings[i], sources[i], turn - LAG if i == 2 else turn, walk, WIDTH)
    async_copy.commit_group()


@jit_kernel(gluon.jit, do_not_specialize=["tokens", "turns"], do_not_specialize_on_alignment=["sums_ptr"])
def _project_backward_on_hopper(
    x_ptr: gl.tensor,
    grad_projection_ptr: gl.tensor,
    fn_ptr: gl.tensor,
    x_factor_ptr: gl.tensor,
    pre_ptr: gl.tensor,
    grad_mixed_ptr: gl.tensor,
    comb_ptr: gl.tensor,
    grad_out_ptr: gl.tensor,
    stats_ptr: gl.tensor,
    scale_ptr: gl.tensor,
    base_ptr: gl.tensor,
    grad_x_ptr: gl.tensor,
    partials_ptr: gl.tensor,
    sums_ptr: gl.tensor,
    board_ptr: gl.tensor,
    tokens: int,
    turns: int,
    WIDTH: gl.constexpr,
    MIXES: gl.constexpr,
) -> None:
    SPLITS: gl.constexpr = WIDTH // 128
    IS_BLOCK: gl.constexpr = comb_ptr is not None
    SLOTS: gl.constexpr = 32 if IS_BLOCK else 16
    # The tiles on their way, and those that wait for the board. A head's must fit in half the shared memory.
    AHEAD: gl.constexpr = 2 if IS_BLOCK else 1
    LAG: gl.constexpr = 3 if IS_BLOCK else 2
    walk, sources = (turns, tokens), (x_ptr, grad_mixed_ptr)
    xs = gl.allocate_shared_memory(gl.bfloat16, [AHEAD + 1 + LAG, 64, 128], SHARED)
    rings = (xs, gl.allocate_shared_memory(gl.bfloat16, [AHEAD + 1 + LAG, 16, 128], SHARED))
    if IS_BLOCK:
        rings += (gl.allocate_shared_memory(gl.bfloat16, [AHEAD + 1, 64, 128], SHARED),)
        sources += (grad_out_ptr,)
    results = gl.allocate_shared_memory(gl.bfloat16, [64, 128], SHARED)
    # The gradient of the projection, whole and in halves. Then comb, with pre from column 16 and x_factor from 20.
    tables = (_table(gl.float32, SLOTS), _table(gl.bfloat16, SLOTS), _table(gl.bfloat16, SLOTS), _table(gl.float32, 32))
    for first in gl.static_range(AHEAD):
        _copy_tiles(rings, sources, first, walk, LAG, WIDTH)

    RIGHT: gl.constexpr = gl.DotOperandLayout(1, _GRAD_X, 1)
    row, column = numbers(SLOTS, 0, RIGHT), gl.program_id(0) * 128 + numbers(128, 1, RIGHT)
    fn, grad_fn, lane = (), (), numbers(16, 1, LANES)
    for i in gl.static_range(4):
        fn += (gl.load(fn_ptr + (row * 4 + i) * WIDTH + column, row < MIXES, other=0.0),)
        grad_fn += (gl.zeros([128, SLOTS], gl.float32, _GRAD_FN),)
    scale, base = gl.load(scale_ptr), gl.load(base_ptr + lane % 4)
    grad_base, grad_scale = gl.zeros([16, 16], gl.float32, LANES), gl.zeros([16, 16], gl.float32, LANES)

    for turn in range(turns + LAG):
        async_copy.wait_group(AHEAD - 1)
        # The small values of the tile that the next turn finishes.
        coming, known = tile_tokens(turn + 1 - LAG, walk, LANES)
        shares, stats = board_ptr + coming * (SPLITS * 4) + lane, stats_ptr + coming * (MIXES + 1)
        seen = peek(shares, known, SPLITS // 4, 16)
        mix, rstd = gl.load(stats + lane % 4, known, other=0.0), gl.load(stats + MIXES, known, other=0.0)
        pre = gl.load(pre_ptr + coming * 4 + lane % 4, known, other=0.0)
        x_factor, front = 0.0, 0.0
        if IS_BLOCK:
            comb = gl.load(comb_ptr + coming * 16 + lane, known, other=0.0)
            x_factor = gl.load(x_factor_ptr + coming, known, other=0.0)
            front = gl.load(grad_projection_ptr + coming * MIXES + lane, known, other=0.0)
            back = gl.load(grad_projection_ptr + coming * MIXES + 16 + lane, known & (lane < 8), other=0.0)
        # The barrier keeps those loads ahead of the copies, behind which they would queue.
        barrier()
        _copy_tiles(rings, sources, turn + AHEAD, walk, LAG, WIDTH)

        token, live = tile_tokens(turn, walk, LANES)
        dots = _dots(in_ring(rings[0], turn), in_ring(rings[1], turn), lane)
        pin(board_ptr + (token * SPLITS + gl.program_id(0)) * 4 + lane, dots, live & (lane < 4))

        if turn >= LAG:
            grad_x, grad_fn = _finish_tile(rings, turn - LAG, tables, fn, grad_fn)
            results.store(grad_x)
            barrier()
            store_tile(grad_x_ptr, results.load(BY_TOKEN), turn - LAG, walk, WIDTH)

        # What `_coefficients_backward` would make of the gradient of pre.
        grad_logit = _sum_four(await_sum(seen, shares, 16), 4) * sigmoid_slope(scale * mix + base)
        along = _sum_four(grad_logit * mix, 1)
        grad_base, grad_scale = grad_base + grad_logit, grad_scale + along
        grad_projection = gl.where(lane < 4, grad_logit * scale * rstd, front)
        factors = gl.where(lane < 4, pre, x_factor - scale * along * rstd * rstd / (4 * WIDTH))
        if IS_BLOCK:
            grad_projection = _side_by_side(grad_projection, back)
        entries = (grad_projection,) + split_wide(grad_projection, gl.bfloat16)
        entries += (_side_by_side(comb if IS_BLOCK else factors, factors),)
        for i in gl.static_range(4):
            tables[i].store(entries[i])
    async_copy.wait_group(0)
    barrier()
    # No copy is under way now. Until here, nothing else may be given their memory.
    for i in gl.static_range(len(rings)):
        rings[i]._keep_alive()

    slot, own_column = numbers(SLOTS, 1, _GRAD_FN), gl.program_id(0) * 128 + numbers(128, 0, _GRAD_FN)
    partials = partials_ptr + (gl.program_id(1) * MIXES + slot) * (4 * WIDTH) + own_column
    for i in gl.static_range(4):
        gl.store(partials + i * WIDTH, grad_fn[i], slot < MIXES)
    if gl.program_id(0) == 0:
        # A row of the partial sums of base's and scale's gradients, with zeros for post and comb.
        SUMS: gl.constexpr = MIXES + (3 if IS_BLOCK else 1)
        sums = sums_ptr + gl.program_id(1) * SUMS + lane
        gl.store(sums, gl.sum(grad_base, 0)[None, :], lane < 4)
        gl.store(sums + MIXES, gl.sum(grad_scale, 0)[None, :], lane == 0)
        at = numbers(32, 1, LANES)
        gl.store(sums_ptr + gl.program_id(1) * SUMS + at, 0.0, (at >= 4) & (at != MIXES) & (at < SUMS))
