"""Where top-k and top-p cut a row of logits, found by passes over it instead of a sort.

A row is the tuple (pointer [ROWS, 1], width), and its shape is (best logit, 1/temperature), each [ROWS, 1].
A NaN fails every comparison here, which keeps it out of every sum.
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, loop_bound


@triton.jit
def load_logits(row: tl.tuple, step: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tile's logits as float32, and their columns."""
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.where(column < row[1], tl.load(row[0] + column, column < row[1]).to(tl.float32), -float("inf")), column


@triton.jit
def tempered(logit: tl.tensor, shape: tl.tuple) -> tl.tensor:
    # Selecting 0 for the best keeps inf - inf and 0·inf out.
    return tl.where(logit == shape[0], 0.0, (logit - shape[0]) * shape[1])


@triton.jit
def mass(logit: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """A token's chance over the best one's."""
    return tl.exp2(tempered(logit, shape) * 1.4426950408889634)


@triton.jit
def best_logit(row: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    best = tl.full((row[0].shape[0], COLUMNS), -float("inf"), tl.float32)
    for step in tl.range(loop_bound(tl.cdiv(row[1], COLUMNS)), loop_unroll_factor=4):
        logit, _ = load_logits(row, step, COLUMNS)
        best = tl.where(logit > best, logit, best)
    return tl.max(best, 1, keep_dims=True)


@triton.jit
def mass_above(row: tl.tuple, shape: tl.tuple, cut: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    total = tl.zeros((row[0].shape[0], COLUMNS), tl.float32)
    for step in tl.range(loop_bound(tl.cdiv(row[1], COLUMNS)), loop_unroll_factor=4):
        logit, _ = load_logits(row, step, COLUMNS)
        total += tl.where(logit > cut, mass(logit, shape), 0.0)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _value_of(key: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The `key`-th value of DTYPE from 0. Below -inf that is -inf, and above +inf it is NaN."""
    INFINITY: tl.constexpr = 2 ** (DTYPE.primitive_bitwidth - 1) - 2**DTYPE.fp_mantissa_width
    bits = tl.abs(tl.maximum(key, -INFINITY)).to(tl.int32 if tl.float32 == DTYPE else tl.int16)
    return bits.to(DTYPE, bitcast=True).to(tl.float32) * tl.where(key < 0, -1.0, 1.0)


@triton.jit
def _add_threes(a: tl.tensor, b: tl.tensor, c: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tuple:
    return a + x, b + y, c + z


@triton.jit
def _row_sums(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    """In one reduction, since its barriers take the time. The interpreter would run that value by value."""
    if INTERPRETED:
        a, b, c = tl.sum(a, 1), tl.sum(b, 1), tl.sum(c, 1)
    else:
        a, b, c = tl.reduce((a, b, c), 1, _add_threes)
    return a[:, None], b[:, None], c[:, None]


@triton.jit
def find_cut(row: tl.tuple, shape: tl.tuple, wanted: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """The largest logit at which the weight from the best down reaches `wanted`, and the weight above it.

    A token weighs its mass, or 1 if `shape` is None. Each pass tries three pivots, which settles two bits
    of the cut. Every sum is made in the same order, so a lower pivot's is never smaller.
    """
    DTYPE: tl.constexpr = row[0].dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    key, above = tl.full(wanted.shape, -(2 ** (BITS - 1)), tl.int32), tl.zeros_like(wanted)
    for done in range(2, BITS + 1, 2):
        quarter = tl.full((1, 1), 1, tl.int32) << BITS - done
        keys = (key + quarter, key + quarter + quarter, key + quarter + quarter + quarter)
        pivots = (_value_of(keys[0], DTYPE), _value_of(keys[1], DTYPE), _value_of(keys[2], DTYPE))
        low = tl.zeros((wanted.shape[0], COLUMNS), tl.float32)
        middle, high = low, low
        for step in tl.range(loop_bound(tl.cdiv(row[1], COLUMNS)), loop_unroll_factor=4):
            logit, _ = load_logits(row, step, COLUMNS)
            weight = 1.0 if shape is None else mass(logit, shape)
            low = tl.where(logit >= pivots[0], low + weight, low)
            middle = tl.where(logit >= pivots[1], middle + weight, middle)
            high = tl.where(logit >= pivots[2], high + weight, high)
        totals = _row_sums(low, middle, high)
        for i in tl.static_range(3):
            key = tl.where(totals[i] >= wanted, keys[i], key)
            above = tl.where(totals[i] >= wanted, above, tl.maximum(above, totals[i]))
    return _value_of(key, DTYPE), above
