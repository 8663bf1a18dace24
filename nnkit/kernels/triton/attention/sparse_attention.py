"""Attention's forward pass. A token's heads are the rows of each product, so a gathered key serves them all."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.attention import hopper
from nnkit.kernels.triton.attention.keys import LOG2_E, NO_SCORE, last_listed, open_view, ranged_tiles, tile_keys
from nnkit.kernels.triton.attention.parts import (
    load_parts,
    own_heads,
    padded,
    part_at,
    product_options,
    products,
)
from nnkit.kernels.triton.attention.ranges import check_ranges
from nnkit.kernels.triton.device import load, loop_bound, narrow, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.product_tiles import add_product
from nnkit.kernels.triton.tiles import Tile, cdiv, hardware


@jit_kernel(do_not_specialize=["ranges", "listed", "tokens", "length"])
def _attend(
    q_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    ranges: int,
    indices_ptr: tl.tensor,
    listed: int,
    tokens: int,
    length: int,
    scale: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    token, head, row = own_heads(HEADS, ROWS)
    kv_ptr += token // tokens * length * WIDTH
    q = load_parts(q_ptr, row, WIDTH, VALUES)
    view = open_view(ranges_ptr, ranges, indices_ptr, listed, length, token, KEYS)
    tiles = ranged_tiles(view) + (tl.max(last_listed(view[2], tl.arange(0, 512), listed, length)) + KEYS) // KEYS

    sink = load(sinks_ptr + head, head < HEADS) * LOG2_E
    peak = tl.maximum(sink, NO_SCORE)
    mass, total = tl.exp2(sink - peak), tl.zeros(q[0].shape, tl.float32)
    for tile in range(loop_bound(tiles)):
        key = tile_keys(view, tile, tl.arange(0, KEYS))
        keys = load_parts(kv_ptr, key, WIDTH, VALUES)
        scores = tl.where((key >= 0)[None, :], products(q, keys, PRECISION) * (scale * LOG2_E), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        total = add_product(total * fade[:, None], narrow(weights, keys[0].dtype), keys[0], PRECISION)

    pointers, mask = part_at(out_ptr, row, VALUES, VALUES)
    store(pointers, total * tl.where(mass == 0, 0.0, 1 / mass)[:, None], mask)
    tl.store(lse_ptr + row, (peak + tl.log2(mass)) / LOG2_E, row >= 0)


def tile_for(q: Tensor, values: int, operands: int) -> Tile:
    """Heads and keys for a step of a kernel that holds so many tensors like a token's queries."""
    device, heads, rest = hardware(q.device), padded(q.shape[-2]), q.shape[-1] - values
    size = (padded(values) + (rest and padded(rest))) * q.element_size()
    # Rows of that size, of heads and of keys, that fit in shared memory beside the smaller tiles.
    room = (216 if device.large_shared_memory and q.element_size() == 2 else 64) * 1024 // size
    rows = next((rows for rows in (64, 32) if rows <= heads and rows * operands + 64 <= room), 16)
    room -= rows * operands
    # With 64 keys, float32 and the indexer's backward would spill.
    most = 64 if q.element_size() == 2 and operands < 3 else 32
    keys = next((keys for keys in (most, 32) if keys < room), 16)
    # At that size, backward has no registers left for a pipeline, and Blackwell's takes too much shared memory.
    stages = 1 if rows * size >= 2**16 and (operands > 1 or not device.has_gluon) else max(min(room // keys, 3), 1)
    return Tile(rows, keys, 8 if rows * size >= 2**15 else 4, stages)


def attend_forward(
    q: Tensor,
    kv: Tensor,
    sinks: Tensor,
    indices: Tensor,
    ranges: Tensor,
    max_range: int,
    scale: float,
    value_dim: int,
    out: Tensor,
    lse: Tensor,
) -> None:
    (tokens, heads, width), count = q.shape[-3:], q.shape[:-2].numel()
    keys = (ranges, ranges.shape[-2], indices, indices.shape[-1], tokens, kv.shape[-2], scale)
    check_ranges(ranges, max_range, kv.shape[-2])
    if hopper.takes(q, value_dim):
        hopper.forward(count, heads, q, kv, sinks, out, lse, *keys)
        return
    tile = tile_for(q, value_dim, 1)
    constants = (heads, width, value_dim, tile.rows, tile.columns)
    options = product_options(q, tile.warps, tile.stages)
    _attend[(count * cdiv(heads, tile.rows),)](q, kv, sinks, out, lse, *keys, *constants, **options)
