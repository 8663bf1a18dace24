"""The projection fn·flatten(x) and the sum of squares of x [T, n, d], in partial sums over the width.

The same pass can first make x from the block before (mhc_post), and apply a mix that is already known.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnkit.kernels.triton.device import load, narrow_for_reuse, store, tile_rows
from nnkit.kernels.triton.launch import Tile, cdiv, hardware
from nnkit.kernels.triton.mhc.products import add_product, padded_mixes, precision, split_wide
from nnkit.kernels.triton.mhc.streams import load_coefficients, load_each, next_stream, weighted_sum

_SPAN = 256
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["tokens"])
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
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    PADDED_MIXES: tl.constexpr,
    SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    SPLITS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    split = tl.program_id(0) % SPLITS
    # Last tokens first: the kernel before ended with them and the next starts with the first, so both hit L2.
    token = tile_rows((tl.num_programs(0) - 1 - tl.program_id(0)) // SPLITS, ROWS)
    live = token < tokens
    mix = tl.arange(0, PADDED_MIXES)[None, :]
    if y_ptr is not None:
        post = load_coefficients(post_ptr, token, live, STREAMS)
        comb = load_coefficients(comb_ptr, token, live, STREAMS * STREAMS)
    if carried_ptr is not None:
        carried = load_coefficients(carried_ptr, token, live, STREAMS)

    projected = tl.zeros((ROWS, PADDED_MIXES), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SPAN, COLUMNS):
        column = split * SPAN + start + tl.arange(0, COLUMNS)
        mask = live & (column < WIDTH)[None, :]
        at = token * (STREAMS * WIDTH) + column[None, :]
        fn_at, fn_mask = mix * (STREAMS * WIDTH) + column[:, None], (mix < MIXES) & (column < WIDTH)[:, None]
        if y_ptr is not None:
            y = load(y_ptr + token * WIDTH + column[None, :], mask)
            before = load_each(before_ptr + at, mask, STREAMS, WIDTH)
        fn = load_each(fn_ptr + fn_at, fn_mask, STREAMS, WIDTH)
        x = ()
        for j in tl.static_range(STREAMS):
            if y_ptr is not None:
                stream = narrow_for_reuse(next_stream(y, before, post, comb, j), x_ptr.dtype.element_ty)
                tl.store(x_ptr + at + j * WIDTH, stream, mask)
            else:
                stream = tl.load(x_ptr + at + j * WIDTH, mask, other=0.0)
            projected = add_product(projected, stream, split_wide(fn[j], stream.dtype), PRECISION)
            x += (stream.to(tl.float32),)
            squares = tl.fma(x[j], x[j], squares)
        if carried_ptr is not None:
            store(mixed_ptr + token * WIDTH + column[None, :], weighted_sum(carried, x), mask)

    partials = partials_ptr + (token * SPLITS + split) * (MIXES + 1)
    tl.store(partials + mix, projected, live & (mix < MIXES))
    tl.store(partials + MIXES, tl.sum(squares, 1)[:, None], live)


def _tile(x: Tensor, mixes: int, fused: bool) -> Tile:
    if x.dtype != torch.bfloat16 or x.shape[-2] > 4 or not hardware(x.device).roomy:
        return Tile(32, 32 if mixes <= 32 else 16, 4, 1)
    return Tile(64, 64, 8, 2) if fused else Tile(64, 64, 4, 2)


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
    # The split follows the width alone, so that a token's bits do not depend on its batch.
    span = min(_SPAN * cdiv(width, _SPAN * _MAX_SPLITS), cdiv(width, tile.columns) * tile.columns)
    splits = cdiv(width, span)
    partials = fn.new_empty(tokens, splits, mixes + 1)
    _project[(cdiv(tokens, tile.rows) * splits,)](
        x,
        fn,
        partials,
        *(update or (None,) * 4),
        carried,
        mixed,
        tokens,
        streams,
        width,
        mixes,
        padded_mixes(mixes),
        span,
        precision(x),
        **tile.options(),
    )
    return partials
