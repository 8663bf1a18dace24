"""The keys' gradient as rows to be summed: Σ over heads of dS·q + P·dO, from the factors dS and P.

A listed key gets a row for each token. Neighbouring tokens' ranges overlap, so there a key gets one for each group.
"""

import math

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.attention.keys import listed_keys, stacked_heads
from nnkit.kernels.triton.attention.parts import padded, product_options
from nnkit.kernels.triton.attention.row_sums import blank_rows
from nnkit.kernels.triton.device import loop_bound, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.product_tiles import ProductTile, add_product
from nnkit.kernels.triton.tiles import cdiv, hardware

GROUP = 64


@triton.jit
def _add_heads(
    total: tl.tensor,
    sources: tl.tuple,
    token: tl.tensor,
    slot: tl.tensor,
    place: tl.tensor,
    column: tl.tensor,
    SIZES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Add the terms of these places of a token's slots. A negative slot is none."""
    q_ptr, grad_ptr, factors_ptr, slots = sources
    factors = factors_ptr + (token * slots + slot)[:, None] * SIZES[1] + place[None, :]
    head, is_q = stacked_heads(place)
    row = token * SIZES[0] + head
    starts = tl.where(is_q, q_ptr + row * SIZES[2], grad_ptr + row * SIZES[3])
    if SIZES[2] % 8 == 0 and SIZES[3] % 8 == 0:
        # Newer compilers lose track of this in the choice, and would load one value at a time.
        starts = tl.multiple_of(starts, 16)
    inside = (head < SIZES[0])[:, None] & (
        (column < SIZES[3])[None, :] | (is_q[:, None] & (column < SIZES[2])[None, :])
    )
    right = tl.load(starts[:, None] + column[None, :], inside, other=0.0)
    return add_product(total, tl.load(factors, (slot >= 0)[:, None], other=0.0), right, PRECISION)


@triton.jit
def _own_block(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's block of rows, and its columns."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)


@jit_kernel(do_not_specialize=["slots", "listed", "tokens", "length"])
def _listed_rows(
    q_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slots: int,
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    listed: int,
    tokens: int,
    length: int,
    SIZES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, column = _own_block(SIZES[2], COLUMNS)
    whole = tl.cdiv(listed, 64) * 64
    token, place = block // tl.cdiv(whole, KEYS), block % tl.cdiv(whole, KEYS) * KEYS + tl.arange(0, KEYS)
    key = listed_keys(indices_ptr + token * listed, place, listed, length)
    if tl.max(key) >= 0:
        total, sources = tl.zeros((KEYS, COLUMNS), tl.float32), (q_ptr, grad_ptr, factors_ptr, slots)
        slot, row = tl.where(key >= 0, slots - whole + place, -1), token * whole + place
        for start in range(0, SIZES[1], DEPTH):
            total = _add_heads(total, sources, token, slot, start + tl.arange(0, DEPTH), column, SIZES, PRECISION)
        inside = (key >= 0)[:, None] & (column < SIZES[2])[None, :]
        store(rows_ptr + row[:, None] * SIZES[2] + column[None, :], total, inside)
        tl.store(ids_ptr + row, token // tokens * length + key, key >= 0)


@jit_kernel(do_not_specialize=["slots", "ranges", "max_range", "reach", "blocks", "tokens", "length"])
def _ranged_rows(
    q_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slots: int,
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    ranges: int,
    max_range: int,
    reach: int,
    blocks: int,
    tokens: int,
    length: int,
    GROUP: tl.constexpr,
    SIZES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = SIZES[1] // DEPTH
    block, column = _own_block(SIZES[2], COLUMNS)
    which, group, groups = block // blocks % ranges, block // blocks // ranges, tl.cdiv(tokens, GROUP)
    sequence, start, member = group // groups, group % groups * GROUP, tl.arange(0, GROUP)
    first_token = sequence * tokens + start
    bounds = ranges_ptr + (first_token * ranges + which) * 2
    begins = tl.load(bounds + member * ranges * 2, start + member < tokens, other=0)
    ends = tl.load(bounds + member * ranges * 2 + 1, start + member < tokens, other=0)
    # Ends grow by at most one a token, so the group's keys lie within `blocks` blocks from here.
    lowest = tl.maximum(tl.load(bounds + 1) - max_range, 0) + (block % blocks).to(tl.int32) * KEYS
    sees = tl.maximum(begins, lowest) < tl.minimum(ends, lowest + KEYS)
    first, stop = tl.min(tl.where(sees, member, GROUP)), tl.max(tl.where(sees, member + 1, 0))
    if first < stop:
        total, sources = tl.zeros((KEYS, COLUMNS), tl.float32), (q_ptr, grad_ptr, factors_ptr, slots)
        key, row = lowest + tl.arange(0, KEYS), block * KEYS + tl.arange(0, KEYS)
        for step in range(loop_bound(first * STEPS), loop_bound(stop * STEPS)):
            own = bounds + step // STEPS * ranges * 2
            begin, end = tl.load(own), tl.load(own + 1)
            slot, token = tl.where((key >= begin) & (key < end), which * reach + key - begin, -1), step // STEPS
            place = step % STEPS * DEPTH + tl.arange(0, DEPTH)
            total = _add_heads(total, sources, first_token + token, slot, place, column, SIZES, PRECISION)
        tl.store(rows_ptr + row[:, None] * SIZES[2] + column[None, :], total, (column < SIZES[2])[None, :])
        tl.store(ids_ptr + row, sequence * length + key, key < length)


def _tile(q: Tensor, factors: Tensor, ranged: bool) -> ProductTile:
    depth, width = math.gcd(factors.shape[-1], 64), padded(q.shape[-1])
    if q.element_size() == 4:
        return ProductTile(64, min(width, 64), 16, stages=2)
    if ranged and hardware(q.device).large_shared_memory:
        return ProductTile(64, min(width, 256), depth, stages=5)
    return ProductTile(64, min(width, 128), depth, stages=2)


def _constants(q: Tensor, grad: Tensor, factors: Tensor, tile: ProductTile) -> tuple[object, ...]:
    """SIZES is (heads, places, q's channels, dO's channels)."""
    return (q.shape[-2], factors.shape[-1], q.shape[-1], grad.shape[-1]), tile.rows, tile.columns, tile.depth


def listed_rows(
    q: Tensor, grad: Tensor, factors: Tensor, indices: Tensor, length: int, rows: Tensor, ids: Tensor
) -> None:
    (sequences, tokens, listed), tile = indices.shape, _tile(q, factors, ranged=False)
    blocks = sequences * tokens * cdiv(cdiv(listed, 64) * 64, tile.rows)
    if blocks:
        arguments = (q, grad, factors, factors.shape[1], rows, ids, indices, listed, tokens, length)
        _listed_rows[(blocks * cdiv(q.shape[-1], tile.columns),)](
            *arguments, *_constants(q, grad, factors, tile), **product_options(q, tile.warps, tile.stages)
        )


def ranged_rows_per_token(ranges: Tensor, max_range: int) -> int:
    """Counting each float32 row twice."""
    return cdiv(2 * ranges.shape[-2] * (max_range + 2 * GROUP), min(GROUP, max(ranges.shape[-3], 1)))


def ranged_rows(
    q: Tensor, grad: Tensor, factors: Tensor, ranges: Tensor, max_range: int, reach: int, sums: Tensor
) -> tuple[Tensor, Tensor]:
    (sequences, tokens, count, _), tile = ranges.shape, _tile(q, factors, ranged=True)
    each = cdiv(max_range + min(GROUP, tokens) - 1, tile.rows)
    blocks = sequences * cdiv(tokens, GROUP) * count * each
    rows, ids = blank_rows(sums, blocks * tile.rows, sums.dtype)
    if blocks:
        arguments = (q, grad, factors, factors.shape[1], rows, ids, ranges, count, max_range, reach, each, tokens)
        options = product_options(q, tile.warps, tile.stages)
        _ranged_rows[(blocks * cdiv(q.shape[-1], tile.columns),)](
            *arguments, sums.shape[1], GROUP, *_constants(q, grad, factors, tile), **options
        )
    return rows, ids
