"""Where top-k and top-p cut a row of logits, found by passes over it instead of a sort.

A row is the tuple (pointer [ROWS, 1], width), and its shape is (best logit, 1/temperature), each [ROWS, 1].
`find_cut` also takes one row in pieces, with a pointer and a width [PIECES, 1] for each.
A NaN fails every comparison here, which keeps it out of every sum.
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, loop_bound, narrow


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
    for step in range(loop_bound(tl.cdiv(row[1], COLUMNS))):
        logit, _ = load_logits(row, step, COLUMNS)
        best = tl.where(logit > best, logit, best)
    return tl.max(best, 1, keep_dims=True)


@triton.jit
def mass_above(row: tl.tuple, shape: tl.tuple, cut: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    total = tl.zeros((row[0].shape[0], COLUMNS), tl.float32)
    for step in range(loop_bound(tl.cdiv(row[1], COLUMNS))):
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
def _key_of(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of `_value_of`."""
    bits = narrow(tl.abs(value), DTYPE).to(tl.int32 if tl.float32 == DTYPE else tl.int16, bitcast=True).to(tl.int32)
    return tl.where(value < 0, -bits, bits)


@triton.jit
def _combine(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    other_least: tl.tensor,
    other_most: tl.tensor,
) -> tl.tuple:
    return a + x, b + y, c + z, tl.minimum(least, other_least), tl.maximum(most, other_most)


@triton.jit
def _flat(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (1, values.numel))


@triton.jit
def _survey(row: tl.tuple, shape: tl.tuple, pivots: tl.tuple, bracket: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """The weight of the tokens at or above each of three pivots, and the lowest and highest logit in the bracket."""
    a = tl.zeros((row[0].shape[0], COLUMNS), tl.float32)
    b, c, least, most = a, a, a + float("inf"), a - float("inf")
    IN_PIECES: tl.constexpr = row[0].shape[0] > pivots[0].shape[0]
    for step in range(loop_bound(tl.cdiv(tl.max(row[1]) if IN_PIECES else row[1], COLUMNS))):
        logit, _ = load_logits(row, step, COLUMNS)
        weight = 1.0 if shape is None else mass(logit, shape)
        a = tl.where(logit >= pivots[0], a + weight, a)
        b = tl.where(logit >= pivots[1], b + weight, b)
        c = tl.where(logit >= pivots[2], c + weight, c)
        least = tl.where(logit >= bracket[0], tl.minimum(least, logit), least)
        most = tl.where(logit <= bracket[1], tl.maximum(most, logit), most)
    if IN_PIECES:
        a, b, c, least, most = _flat(a), _flat(b), _flat(c), _flat(least), _flat(most)
    # In one reduction, since its barriers take the time. The interpreter would run that value by value.
    if INTERPRETED:
        a, b, c, least, most = tl.sum(a, 1), tl.sum(b, 1), tl.sum(c, 1), tl.min(least, 1), tl.max(most, 1)
    else:
        a, b, c, least, most = tl.reduce((a, b, c, least, most), 1, _combine)
    return a[:, None], b[:, None], c[:, None], least[:, None], most[:, None]


@triton.jit
def find_cut(row: tl.tuple, shape: tl.tuple, wanted: tl.tensor, bracket: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """The largest logit at which the weight from the best down reaches `wanted`, and the weight above it.

    A token weighs its mass, or 1 if `shape` is None. `bracket` is the lowest and the highest that the cut can be.
    Each pass keeps a quarter of the bracket, less any ends that hold no logit. Every sum is made in the same order, so
    a lower pivot's is never smaller.
    """
    DTYPE: tl.constexpr = row[0].dtype.element_ty
    # The weight reaches `wanted` at the key `low`, and not at `high`, where it is `above`.
    low, high, above = _key_of(bracket[0], DTYPE), _key_of(bracket[1], DTYPE) + 1, tl.zeros_like(wanted)
    # Triton 3.6 fails to compile this as a while loop.
    for _round in range(DTYPE.primitive_bitwidth // 2):
        is_open = low + 1 < high
        if tl.max(is_open.to(tl.int32)) > 0:
            keys, pivots = (), ()
            for i in tl.static_range(3):
                keys += (low + (((high.to(tl.int64) - low) * (i + 1) + 3) >> 2).to(tl.int32),)
                pivots += (_value_of(keys[i], DTYPE),)
            found = _survey(row, shape, pivots, (_value_of(low, DTYPE), _value_of(high - 1, DTYPE)), COLUMNS)
            for i in tl.static_range(3):
                enough, short = is_open & (found[i] >= wanted), is_open & (found[2 - i] < wanted)
                low = tl.where(enough, keys[i], low)
                high, above = tl.where(short, keys[2 - i], high), tl.where(short, found[2 - i], above)
            # Where the whole row falls short, the bracket ends up below every logit.
            least = _key_of(found[3], DTYPE)
            low = tl.where(least < high, tl.maximum(low, least), low)
            high = tl.minimum(high, _key_of(found[4], DTYPE) + 1)
    return _value_of(low, DTYPE), above
