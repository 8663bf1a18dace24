"""Device functions on a tile of every stream, held as a tuple so that any stream count fits unpadded.

All kernels mix through these, in one order of fused multiply-adds, so their streams agree bit for bit.
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import lane_sums, load


@triton.jit
def load_each(pointers: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    values = ()
    for i in tl.static_range(COUNT):
        values += (load(pointers + i * STRIDE, mask),)
    return values


@triton.jit
def quarters(values: tl.tensor) -> tl.tuple:
    """The four slices of [rows, columns, 2, 2], in row-major order."""
    even, odd = tl.split(values)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_coefficients(
    pointer: tl.tensor, token: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, STAGES: tl.constexpr = 1
) -> tl.tuple:
    """The COUNT values that each token [ROWS, 1] owns, in a loop of STAGES pipeline stages."""
    if STAGES > 1 and COUNT % 4 == 0:
        # A pipeline copies every load through shared memory, and four values cost it as much as one.
        values = ()
        for first in tl.static_range(0, COUNT, 4):
            four = load(pointer + token * COUNT + first + tl.arange(0, 4)[None, :], live)
            values += quarters(tl.reshape(four, (token.shape[0], 1, 2, 2)))
    else:
        values = load_each(pointer + token * COUNT, live, COUNT, 1)
    return values


@triton.jit
def zeros_each(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.full((ROWS, COLUMNS), 0.0, tl.float32),)
    return values


@triton.jit
def weighted_sum(weights: tl.tuple, streams: tl.tuple) -> tl.tensor:
    total = weights[0] * streams[0]
    for i in tl.static_range(1, len(streams)):
        total = tl.fma(weights[i], streams[i], total)
    return total


@triton.jit
def next_stream(y: tl.tensor, streams: tl.tuple, post: tl.tuple, comb: tl.tuple, J: tl.constexpr) -> tl.tensor:
    """postⱼ·y + Σᵢ comb[i, j]·xᵢ"""
    total = post[J] * y
    for i in tl.static_range(len(streams)):
        total = tl.fma(comb[i * len(streams) + J], streams[i], total)
    return total


@triton.jit
def add_unmixed(total: tl.tensor, grads: tl.tuple, comb: tl.tuple, STREAM: tl.constexpr) -> tl.tensor:
    """total + Σⱼ comb[STREAM, j]·gradⱼ: the gradient that reaches a stream through comb."""
    for j in tl.static_range(len(grads)):
        total = tl.fma(comb[STREAM * len(grads) + j], grads[j], total)
    return total


@triton.jit
def tile_dots(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """The lane sums of every ⟨leftᵢ, rightⱼ⟩ of a tile, in row-major order."""
    dots = ()
    for i in tl.static_range(len(left)):
        for j in tl.static_range(len(right)):
            dots += (lane_sums(left[i] * right[j]),)
    return dots


@triton.jit
def add_dots(sums: tl.tuple, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    dots, updated = tile_dots(left, right), ()
    for i in tl.static_range(len(sums)):
        updated += (sums[i] + dots[i],)
    return updated


@triton.jit
def store_dots(pointers: tl.tensor, dots: tl.tuple, live: tl.tensor) -> None:
    """Finish lane sums [ROWS, lanes] and store them side by side from pointers [ROWS, 1].

    Each lane stores one, from where it is. Other layouts cost a trip through shared memory.
    """
    LANES: tl.constexpr = dots[0].shape[1]
    lane = tl.arange(0, LANES)[None, :]
    for first in tl.static_range(0, len(dots), LANES):
        packed = tl.zeros(dots[0].shape, tl.float32)
        for i in tl.static_range(first, first + LANES if first + LANES < len(dots) else len(dots)):
            packed = tl.where(lane == i - first, tl.sum(dots[i], 1, keep_dims=True), packed)
        tl.store(pointers + first + lane, packed, live & (first + lane < len(dots)))


@triton.jit
def store_many_dots(pointers: tl.tensor, dots: tl.tuple, live: tl.tensor) -> None:
    """`store_dots` for up to 32 lanes, in under one shuffle a dot.

    In each round a lane hands half of its dots to a partner, and adds the partner's share of the rest.
    """
    LANES: tl.constexpr = dots[0].shape[1]
    COUNT: tl.constexpr = len(dots)
    lane = tl.arange(0, LANES)[None, :]
    for bit in tl.static_range(5):
        if 1 << bit < LANES:
            upper, partner = (lane >> bit) % 2 == 1, tl.broadcast_to(lane ^ (1 << bit), dots[0].shape)
            halved = ()
            for i in tl.static_range(0, len(dots), 2):
                even, odd = dots[i], dots[i + 1 if i + 1 < len(dots) else i]
                halved += (tl.where(upper, odd, even) + tl.gather(tl.where(upper, even, odd), partner, 1),)
            dots = halved
    for i in tl.static_range(len(dots)):
        tl.store(pointers + i * LANES + lane, dots[i], live & (i * LANES + lane < COUNT))


@triton.jit
def sum_splits(
    partials_ptr: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    mask: tl.tensor,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """Sum partials [T, SPLITS, SLOTS] over the splits, in their order."""
    partials = partials_ptr + token * (SPLITS * SLOTS) + slot
    total = tl.zeros(mask.shape, tl.float32)
    for first in range(0, SPLITS, 32):
        # Unrolled, so that the loads are in flight together.
        for split in tl.static_range(32 if SPLITS > 32 else SPLITS):
            total += load(partials + (first + split) * SLOTS, mask & (first + split < SPLITS))
    return total
