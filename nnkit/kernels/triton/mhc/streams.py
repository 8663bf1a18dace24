"""Device functions on a tile of every stream, held as a tuple so that any stream count fits unpadded.

All kernels mix through these, in one order of fused multiply-adds, so their streams agree bit for bit.
"""

import triton
import triton.language as tl

from nnkit.kernels.triton.device import lane_sums, load, store


@triton.jit
def load_each(pointers: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    values = ()
    for i in tl.static_range(COUNT):
        values += (load(pointers + i * STRIDE, mask),)
    return values


@triton.jit
def load_coefficients(pointer: tl.tensor, token: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The COUNT values that each token [ROWS, 1] owns."""
    return load_each(pointer + token * COUNT, live, COUNT, 1)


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
def add_dots(sums: tl.tuple, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """Add every ⟨leftᵢ, rightⱼ⟩ of a tile, in row-major order, to the running lane sums."""
    updated = ()
    for i in tl.static_range(len(left)):
        for j in tl.static_range(len(right)):
            updated += (sums[i * len(right) + j] + lane_sums(left[i] * right[j]),)
    return updated


@triton.jit
def store_dots(pointers: tl.tensor, sums: tl.tuple, live: tl.tensor) -> None:
    """Finish the lane sums, and store them side by side from pointers [ROWS, 1]."""
    for i in tl.static_range(len(sums)):
        store(pointers + i, tl.sum(sums[i], 1)[:, None], live)
