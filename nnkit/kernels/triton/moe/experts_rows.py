"""Between tokens and sorted rows. `places` [T, k] names each token's rows, with -1 for none.

`gains` [T, k], where given, multiply what passes between a token and each of its rows.
"""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, outlast_neighbour, own_tile, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, overlapped, power_of_two, row_tile


@jit_kernel(do_not_specialize=["tokens"])
def _spread_tokens(
    source_ptr: tl.tensor,
    places_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = own_tile(WIDTH, ROWS, COLUMNS)
    values = load(source_ptr + token * WIDTH + column, (token < tokens) & (column < WIDTH))
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = tl.load(places_ptr + token * TOP_K + choice, token < tokens, other=-1).to(tl.int64)
        gain = load(gains_ptr + token * TOP_K + choice, row >= 0)
        store(rows_ptr + row * WIDTH + column, values * gain, (row >= 0) & (column < WIDTH))


@jit_kernel(do_not_specialize=["tokens"])
def _sum_rows(
    rows_ptr: tl.tensor,
    places_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = own_tile(WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = tl.load(places_ptr + token * TOP_K + choice, token < tokens, other=-1).to(tl.int64)
        values = load(rows_ptr + row * WIDTH + column, (row >= 0) & (column < WIDTH))
        total += values if gains_ptr is None else values * load(gains_ptr + token * TOP_K + choice, row >= 0)
    store(out_ptr + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))
    outlast_neighbour()


@jit_kernel(do_not_specialize=["slots"])
def _sum_shares(
    shares_ptr: tl.tensor,
    places_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slots: int,
    SHARES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot, share = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    row = tl.load(places_ptr + slot, slot < slots, other=-1).to(tl.int64)
    shares = load(shares_ptr + row * SHARES + share, (row >= 0) & (share < SHARES))
    total = tl.sum(shares, 1, keep_dims=True)
    if gains_ptr is not None:
        total /= tl.load(gains_ptr + slot, row >= 0, other=1.0).to(tl.float32)
    store(out_ptr + slot, total, slot < slots)


def _tile(width: int) -> Tile:
    return row_tile(width, 1024, 1024)


def spread_tokens(source: Tensor, places: Tensor, gains: Tensor) -> Tensor:
    """Each token of `source` [T, d], copied to its rows."""
    (tokens, top_k), width = places.shape, source.shape[-1]
    rows, tile = source.new_empty(tokens * top_k, width), _tile(width)
    grid = (cdiv(tokens, tile.rows) * cdiv(width, tile.columns),)
    _spread_tokens[grid](source, places, gains, rows, tokens, top_k, width, **tile.options())
    return rows


def sum_rows(rows: Tensor, places: Tensor, out: Tensor, gains: Tensor | None = None, beside: bool = False) -> None:
    """out [T, d] = the sum of each token's rows, in the order of its choices.

    If `beside`, it may run during the previous kernel, which must write none of these tensors.
    """
    (tokens, top_k), width = places.shape, rows.shape[1]
    tile = _tile(width)
    grid = (cdiv(tokens, tile.rows) * cdiv(width, tile.columns),)
    options = tile.options() | (overlapped(out.device) if beside else {})
    _sum_rows[grid](rows, places, gains, out, tokens, top_k, width, **options)


def sum_shares(shares: Tensor, places: Tensor, gains: Tensor | None, out: Tensor) -> None:
    """out [T, k] = the sum along each slot's row of `shares`, without the gain that is in them."""
    slots, count = shares.shape
    columns = power_of_two(count)
    tile = Tile(max(1024 // columns, 1), columns)
    _sum_shares[(cdiv(slots, tile.rows),)](shares, places, gains, out, slots, count, **tile.options())
