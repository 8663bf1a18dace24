"""mhc_multilayer_recompute: a tile of the streams stays in registers through every layer."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import narrow_for_reuse, own_tile, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.streams import load_coefficients, load_each, next_stream, weighted_sum
from nnkit.kernels.triton.tiles import Tile, cdiv, row_tile

# The layers are unrolled, so a longer run is cut into launches that bound compile time and registers.
_LAYERS_PER_LAUNCH = 12


@jit_kernel(do_not_specialize=["tokens"])
def _recompute(
    x_ptr: tl.tensor,
    pre_ptrs: tl.tuple,
    y_ptrs: tl.tuple,
    post_ptrs: tl.tuple,
    comb_ptrs: tl.tuple,
    input_ptrs: tl.tuple,
    residual_ptrs: tl.tuple,
    tokens: int,
    PRES: tl.constexpr,
    POSTS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = own_tile(WIDTH, ROWS, COLUMNS)
    live = token < tokens
    at, mask = token * (STREAMS * WIDTH) + column, live & (column < WIDTH)
    x = load_each(x_ptr + at, mask, STREAMS, WIDTH)
    # The compiler may not move a load above a store, so the slow loads all come first.
    ys = ()
    for layer in tl.static_range(POSTS):
        ys += (tl.load(y_ptrs[layer] + token * WIDTH + column, mask, other=0.0),)

    for layer in tl.static_range(PRES if PRES > POSTS else POSTS):
        if layer < POSTS:
            post = load_coefficients(post_ptrs[layer], token, live, STREAMS)
            comb = load_coefficients(comb_ptrs[layer], token, live, STREAMS * STREAMS)
        if layer < PRES:
            pre = load_coefficients(pre_ptrs[layer], token, live, STREAMS)
            store(input_ptrs[layer] + token * WIDTH + column, weighted_sum(pre, x), mask)
        if layer < POSTS:
            updated = ()
            for j in tl.static_range(STREAMS):
                stream = narrow_for_reuse(
                    next_stream(ys[layer].to(tl.float32), x, post, comb, j), x_ptr.dtype.element_ty
                )
                tl.store(residual_ptrs[layer] + at + j * WIDTH, stream, mask)
                updated += (stream.to(tl.float32),)
            x = updated


def _tile(width: int) -> Tile:
    return row_tile(width, 1024, 1024)


def multilayer_recompute_forward(
    x: Tensor, pres: list[Tensor], ys: list[Tensor], posts: list[Tensor], combs: list[Tensor], outputs: list[Tensor]
) -> None:
    (streams, width), tokens, tile = x.shape[-2:], x.shape[:-2].numel(), _tile(x.shape[-1])
    inputs, residuals = outputs[: len(pres)], outputs[len(pres) :]
    grid = (cdiv(tokens, tile.rows) * cdiv(width, tile.columns),)
    for start in range(0, max(len(pres), len(posts)), _LAYERS_PER_LAUNCH):
        layers = slice(start, start + _LAYERS_PER_LAUNCH)
        _recompute[grid](
            residuals[start - 1] if start else x,
            *(tuple(each[layers]) or None for each in (pres, ys, posts, combs, inputs, residuals)),
            *(tokens, len(pres[layers]), len(posts[layers]), streams, width),
            **tile.options(),
        )
