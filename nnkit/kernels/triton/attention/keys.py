"""A token's keys, tile by tile: those of its two ranges, and then those that its indices list.

A token's *view* is the tuple (its ranges' bounds and tiles, its indices, their count, the number of keys).
These functions make no tensor of their own, so the Gluon kernels call them too.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Stands for the maximum of no scores. With -inf, differences would be NaN.
NO_SCORE = tl.constexpr(-1e38)


@triton.constexpr_function
def factor_gain(dtype: tl.dtype) -> float:
    """What dS and P are multiplied by while they are in this dtype. In float16, a small gradient's dS would vanish."""
    return 32.0 if dtype == tl.float16 else 1.0


@triton.jit
def _range(ranges_ptr: tl.tensor, token: tl.tensor, ranges: int, which: int, KEYS: tl.constexpr) -> tl.tuple:
    bounds = ranges_ptr + (token * ranges + which) * 2
    begin, end = tl.load(bounds, which < ranges, other=0), tl.load(bounds + 1, which < ranges, other=0)
    return begin, end, (end - begin + KEYS - 1) // KEYS


@triton.jit
def open_view(
    ranges_ptr: tl.tensor,
    ranges: int,
    indices_ptr: tl.tensor,
    listed: int,
    length: int,
    token: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    first, second = _range(ranges_ptr, token, ranges, 0, KEYS), _range(ranges_ptr, token, ranges, 1, KEYS)
    return first, second, indices_ptr + token * listed, listed, length


@triton.jit
def listed_keys(row_ptr: tl.tensor, slot: tl.tensor, listed: int, length: int) -> tl.tensor:
    """The keys in these slots of a row of indices, in int32, with -1 for none."""
    key = tl.load(row_ptr + slot, (slot >= 0) & (slot < listed), other=-1)
    return tl.where((key >= 0) & (key < length), key, -1).to(tl.int32)


@triton.jit
def ranged_tiles(view: tl.tuple) -> tl.tensor:
    return view[0][2] + view[1][2]


@triton.jit
def last_listed(row_ptr: tl.tensor, lane: tl.tensor, listed: int, length: int) -> tl.tensor:
    """For each lane, the last of its slots that lists a key, or -1. Early tokens' lists are mostly empty."""
    last, start = lane * 0 - 1, 0
    while start < listed:
        last = tl.where(listed_keys(row_ptr, start + lane, listed, length) >= 0, start + lane, last)
        start += lane.shape[0]
    return last


@triton.jit
def tile_keys(view: tl.tuple, tile: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A tile's keys, with -1 for none."""
    KEYS: tl.constexpr = lane.shape[0]
    first, second, row_ptr, listed, length = view
    is_first = tile < first[2]
    key = tl.where(is_first, first[0], second[0] - first[2] * KEYS) + tile * KEYS + lane
    key = tl.where(key < tl.where(is_first, first[1], second[1]), key, -1)
    return tl.maximum(key, listed_keys(row_ptr, (tile - ranged_tiles(view)) * KEYS + lane, listed, length))


@triton.jit
def first_slot(view: tl.tuple, tile: tl.tensor, ranges: int, reach: int, KEYS: tl.constexpr) -> tl.tensor:
    """Where a tile starts among a token's slots: `reach` for each range, and then the listed ones."""
    ranged = tl.where(tile < view[0][2], 0, reach - view[0][2] * KEYS)
    return tile * KEYS + tl.where(tile < ranged_tiles(view), ranged, ranges * reach - ranged_tiles(view) * KEYS)


@triton.jit
def stacked_heads(place: tl.tensor) -> tl.tuple:
    """A slot's factors are eight heads' dS and then their P. This is a place's head, and whether it holds dS."""
    return place // 16 * 8 + place % 8, place % 16 < 8
