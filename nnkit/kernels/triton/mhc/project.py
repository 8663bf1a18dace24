"""The projection fn·flatten(x) and the sum of squares of x [T, n, d], in partial sums over the width.

The same pass can first make x from the block before (mhc_post), and apply a mix that is already known.
Where shared memory allows, a program keeps its columns of fn there while it walks over the tokens.
"""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import lane_sums, load, narrow_for_reuse, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.products import (
    add_product,
    group_columns,
    group_size,
    grouped,
    is_tuned,
    padded_mixes,
    precision,
    split_wide,
)
from nnkit.kernels.triton.mhc.streams import load_coefficients, load_each, next_stream, store_dots, weighted_sum
from nnkit.kernels.triton.tiles import Tile, cdiv, share_rows

# Where a program walks along the width, it takes this many columns, or more to keep the partial sums few.
_SPAN = 256
_MAX_SPLITS = 64


@triton.jit
def _fn_tile(
    fn_ptr: tl.tensor,
    column: tl.tensor,
    real: tl.tensor,
    HALVES: tl.constexpr,
    LENGTH: tl.constexpr,
    MIXES: tl.constexpr,
    PADDED_MIXES: tl.constexpr,
) -> tl.tensor:
    """Columns of fn [MIXES, LENGTH]. With HALVES = 2, each row comes as its two bfloat16 halves."""
    row = tl.arange(0, HALVES * PADDED_MIXES)[:, None]
    mix = row // HALVES
    tile = load(fn_ptr + mix * LENGTH + column[None, :], (mix < MIXES) & real[None, :])
    if HALVES == 2:
        low, high = split_wide(tile, tl.bfloat16)
        tile = tl.where(row % 2 == 0, high, low)
    return tile


@jit_kernel(do_not_specialize=["tokens", "steps"], do_not_specialize_on_alignment=["partials_ptr"])
def _project(
    x_ptr: tl.tensor,
    fn_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    y_ptr: tl.tensor,
    before_ptr: tl.tensor,
    post_ptr: tl.tensor,
    comb_ptr: tl.tensor,
    carried_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    tokens: int,
    steps: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    PADDED_MIXES: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    SPLITS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    HALVES: tl.constexpr = 2 if x_ptr.dtype.element_ty == tl.bfloat16 else 1
    split, mix = tl.program_id(0), tl.arange(0, PADDED_MIXES)[None, :]
    if SPAN == COLUMNS:
        fn_at, real = group_columns(split * SPAN, GROUP, WIDTH, COLUMNS)
        kept_fn = ()
        for j in tl.static_range(0, STREAMS, GROUP):
            kept_fn += (_fn_tile(fn_ptr + j * WIDTH, fn_at, real, HALVES, STREAMS * WIDTH, MIXES, PADDED_MIXES),)

    for step in tl.range(steps, num_stages=STAGES):
        # Last tokens first: the kernel before ended with them and the next starts with the first, so both hit L2.
        token = tile_rows(tl.num_programs(1) * (steps - 1 - step) + tl.program_id(1), ROWS)
        live = token < tokens
        if y_ptr is not None:
            post = load_coefficients(post_ptr, token, live, STREAMS, STAGES)
            comb = load_coefficients(comb_ptr, token, live, STREAMS * STREAMS, STAGES)
        if carried_ptr is not None:
            carried = load_coefficients(carried_ptr, token, live, STREAMS, STAGES)

        projected = tl.zeros((HALVES * PADDED_MIXES, ROWS), tl.float32)
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, SPAN, COLUMNS):
            column = split * SPAN + start + tl.arange(0, COLUMNS)[None, :]
            at, mask = token * (STREAMS * WIDTH) + column, live & (column < WIDTH)
            if y_ptr is not None:
                y = load(y_ptr + token * WIDTH + column, mask)
                before = load_each(before_ptr + at, mask, STREAMS, WIDTH)
            stored, x = (), ()
            for j in tl.static_range(STREAMS):
                if y_ptr is not None:
                    stored += (narrow_for_reuse(next_stream(y, before, post, comb, j), x_ptr.dtype.element_ty),)
                    tl.store(x_ptr + at + j * WIDTH, stored[j], mask)
                else:
                    stored += (tl.load(x_ptr + at + j * WIDTH, mask, other=0.0),)
                x += (stored[j].to(tl.float32),)
                squares = tl.fma(x[j], x[j], squares)
            if carried_ptr is not None:
                store(mixed_ptr + token * WIDTH + column, weighted_sum(carried, x), mask)
            operands = grouped(stored, GROUP)
            for j in tl.static_range(len(operands)):
                if SPAN == COLUMNS:
                    fn = kept_fn[j]
                else:
                    fn_at, real = group_columns(split * SPAN + start, GROUP, WIDTH, COLUMNS)
                    fn = _fn_tile(fn_ptr + j * GROUP * WIDTH, fn_at, real, HALVES, STREAMS * WIDTH, MIXES, PADDED_MIXES)
                projected = add_product(projected, fn, tl.trans(operands[j]), PRECISION)

        sums = tl.trans(tl.sum(tl.reshape(projected, (PADDED_MIXES, HALVES, ROWS)), 1))
        partials = partials_ptr + (token * SPLITS + split) * (MIXES + 1)
        tl.store(partials + mix, sums, live & (mix < MIXES))
        store_dots(partials + MIXES, (lane_sums(squares),), live)


def _tile(x: Tensor, mixes: int, fused: bool) -> Tile:
    if not is_tuned(x):
        return Tile(32, 32 if mixes <= 32 else 16, 4, 1, 4)
    return Tile(32, 128, 8, 3, 1) if fused else Tile(16, 128, 4, 3, 2)


def project(
    x: Tensor,
    fn: Tensor,
    update: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
    carried: Tensor | None = None,
    mixed: Tensor | None = None,
) -> Tensor:
    """Returns partials [T, splits, len(fn) + 1], whose last column is the sum of squares.

    With `update`, the arguments of mhc_post, x is written and not read. With `carried`, a mix [T, n],
    `mixed` receives mhc_pre_apply_mix of x.
    """
    (streams, width), mixes = x.shape[-2:], fn.shape[0]
    tokens, tile = x.shape[:-2].numel(), _tile(x, mixes, update is not None)
    # The split never follows the token count, so that a token's bits do not depend on its batch.
    if is_tuned(x):
        span, padded = tile.columns, 32
    else:
        span = min(_SPAN * cdiv(width, _SPAN * _MAX_SPLITS), cdiv(width, tile.columns) * tile.columns)
        padded = padded_mixes(mixes)
    # Streams that are only read reach the tensor cores straight from the pipeline's buffers, one each.
    splits, group = cdiv(width, span), group_size(x) if update else 1
    programs, steps = share_rows(tokens, tile, x.device, splits)
    partials = fn.new_empty(tokens, splits, mixes + 1)
    _project[(splits, programs)](
        *(x, fn, partials, *(update or (None,) * 4), carried, mixed, tokens, steps),
        *(streams, width, mixes, padded, group, span, precision(x), tile.stages),
        **tile.options(),
    )
    return partials
