"""mhc_expand: copy x [T, d] into each stream; backward sums the streams."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, own_tile, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import cdiv, row_tile


@jit_kernel(do_not_specialize=["tokens"])
def _expand(
    single_ptr: tl.tensor,
    streams_ptr: tl.tensor,
    tokens: int,
    BACKWARD: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = own_tile(WIDTH, ROWS, COLUMNS)
    mask = (token < tokens) & (column < WIDTH)
    single = single_ptr + token * WIDTH + column
    streams = streams_ptr + token * (STREAMS * WIDTH) + column
    if BACKWARD:
        total = load(streams, mask)
        for i in tl.static_range(1, STREAMS):
            total += load(streams + i * WIDTH, mask)
        store(single, total, mask)
    else:
        value = tl.load(single, mask)
        for i in tl.static_range(STREAMS):
            tl.store(streams + i * WIDTH, value, mask)


def _launch(single: Tensor, streams: Tensor, backward: bool) -> None:
    count, width = streams.shape[-2:]
    tokens, tile = single.numel() // width, row_tile(width, 1024, 1024)
    grid = (cdiv(tokens, tile.rows) * cdiv(width, tile.columns),)
    _expand[grid](single, streams, tokens, backward, count, width, **tile.options())


def expand_forward(x: Tensor, streams: int, out: Tensor) -> None:
    _launch(x, out, backward=False)


def expand_backward(grad: Tensor, grad_x: Tensor) -> None:
    _launch(grad_x, grad, backward=True)
