"""Selection on bit planes.

Each thread turns 32 neighbouring values on their side, into one word per bit of the format: bit i of plane b
is bit b of value i. A round of radix selection is then one AND and one bit count for all 32, and a set of
values is a word. That makes about 10 instructions a value, whatever the values are.
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED
from triton.language import target_info


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    if not INTERPRETED and target_info.is_cuda():
        count = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], tl.int32, True, 1)
    else:
        pairs = word - ((word >> 1) & 0x55555555)
        nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
        count = (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    return count


@triton.jit
def low_bits(count: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """A word of `count` ones, clamped to 0 to MOST ≤ 32."""
    return ((tl.full((1, 1), 1, tl.int64) << tl.minimum(tl.maximum(count, 0), MOST).to(tl.int64)) - 1).to(tl.int32)


@triton.constexpr_function
def _exchanges(count: int) -> tuple[tuple[int, int, int], ...]:
    """The steps that transpose `count` words. Each swaps the odd fields of one word with the even fields of another.

    A step is (one word, the other, the bits in a field). With two values a word, the first stage's gap holds
    the lowest bit of a value's number until the last stage.
    """
    gaps = (16, 8, 4, 2, 1) if count == 32 else (8, 4, 2, 1, 8)
    return tuple((i, i + gap, 16 >> stage) for stage, gap in enumerate(gaps) for i in range(count) if not i & gap)


@triton.constexpr_function
def _exchanges_in_ptx(count: int) -> str:
    """As one block, since Triton's compile time grows with the square of a kernel's operations."""
    lines = [f"{{ .reg .b32 w<{count}>, up, down;", *(f"mov.b32 w{i}, ${count + i};" for i in range(count))]
    for low, high, bits in _exchanges(count):
        if bits >= 8:
            evens, odds = (0x5410, 0x7632) if bits == 16 else (0x6240, 0x7351)
            lines += [f"prmt.b32 up, w{low}, w{high}, {evens};", f"prmt.b32 w{high}, w{low}, w{high}, {odds};"]
            lines += [f"mov.b32 w{low}, up;"]
        else:
            # 0xE4 takes the first operand where the third has ones, else the second.
            even = (2**32 - 1) // (2**bits + 1)
            lines += [f"shl.b32 up, w{high}, {bits};", f"shr.b32 down, w{low}, {bits};"]
            lines += [f"lop3.b32 w{low}, w{low}, up, {even}, 0xE4;", f"lop3.b32 w{high}, down, w{high}, {even}, 0xE4;"]
    return "\n".join([*lines, *(f"mov.b32 ${i}, w{i};" for i in range(count)), "}"])


@triton.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=r"] * count + ["r"] * count)


@triton.constexpr_function
def _word_types(count: int) -> tuple[tl.dtype, ...]:
    return (tl.int32,) * count


@triton.jit
def _exchange(words: tl.tuple, LOW: tl.constexpr, HIGH: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    moved = ((words[LOW] >> BITS) ^ words[HIGH]) & (2**32 - 1) // (2**BITS + 1)
    low, high = words[LOW] ^ (moved << BITS), words[HIGH] ^ moved
    return words[:LOW] + (low,) + words[LOW + 1 : HIGH] + (high,) + words[HIGH + 1 :]


@triton.jit
def to_planes(words: tl.tuple) -> tl.tuple:
    """32 values, in 16 or 32 words as they lie in memory, as planes from the lowest bit to the sign."""
    COUNT: tl.constexpr = len(words)
    if not INTERPRETED and target_info.is_cuda():
        words = tl.inline_asm_elementwise(
            _exchanges_in_ptx(COUNT), _constraints(COUNT), words, _word_types(COUNT), True, 1
        )
    else:
        STEPS: tl.constexpr = _exchanges(COUNT)
        for step in tl.static_range(5 * COUNT // 2):
            words = _exchange(words, STEPS[step][0], STEPS[step][1], STEPS[step][2])
    planes = ()
    for bit in tl.static_range(len(words)):
        planes += (words[bit if len(words) == 32 else bit % 2 * 8 + bit // 2],)
    return planes


@triton.jit
def ordered(planes: tl.tuple, MANTISSA: tl.constexpr) -> tl.tuple:
    """Planes of floats as planes of unsigned keys in their order, and the NaNs. -0 equals 0, and NaN is highest."""
    fraction, any_exponent, full_exponent = planes[0], planes[MANTISSA], planes[MANTISSA]
    for bit in tl.static_range(1, MANTISSA):
        fraction |= planes[bit]
    for bit in tl.static_range(MANTISSA + 1, len(planes) - 1):
        any_exponent |= planes[bit]
        full_exponent &= planes[bit]
    nan = full_exponent & fraction
    negative = planes[len(planes) - 1] & (fraction | any_exponent) & (nan ^ -1)
    keys = ()
    for bit in tl.static_range(len(planes) - 1):
        keys += (planes[bit] ^ negative,)
    return keys + (negative ^ -1,), nan


@triton.jit
def _lowest(word: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The `count` lowest ones of a word."""
    span = tl.zeros_like(word)
    for level in tl.static_range(5):
        wider = (span << (16 >> level)) | (2 ** (16 >> level) - 1)
        span = tl.where(count_bits(word & wider) <= count, wider, span)
    return tl.where(count_bits(word) <= count, word, word & span)


@triton.jit
def _settle_bit(state: tl.tuple, plane: tl.tensor, count: tl.tensor) -> tl.tuple:
    """`count` of the tied values have this bit. If they all fit, the search goes on among the others."""
    above, tied, spare, size = state
    fit = (count - spare) >> 31
    return (
        above | tied & plane & fit,
        tied & (plane ^ fit),
        spare - (count & fit),
        tl.where(fit < 0, size - count, count),
    )


@triton.jit
def _warp_sums(counts: tl.tensor) -> tl.tensor:
    """Sums of 32 neighbours, which take one instruction as int32."""
    LANES: tl.constexpr = min(counts.shape[1], 32)
    return tl.sum(tl.reshape(counts, (counts.shape[0], counts.shape[1] // LANES, LANES)), 2).to(tl.int64)


@triton.jit
def _settle_two_bits(state: tl.tuple, high: tl.tensor, low: tl.tensor) -> tl.tuple:
    """Three counts in one reduction, whose barriers take longer than the counting."""
    tied = state[1]
    both = _warp_sums(count_bits(tied & high) << 16 | count_bits(tied & high & low))
    counts = _warp_sums(count_bits(tied & (high | low))) << 32 | both
    # A scalar has no layout. That of a lone sum would spread to the planes, and give every thread all of them.
    counts = tl.sum(tl.sum(counts, 1), 0) if tied.shape[0] == 1 else tl.sum(counts, 1, keep_dims=True)
    both, either = counts.to(tl.int32), (counts >> 32).to(tl.int32)
    highs = both >> 16 & 0xFFFF
    return _settle_bit(_settle_bit(state, high, highs), low, tl.where(highs < state[2], either - highs, both & 0xFFFF))


@triton.jit
def largest(keys: tl.tuple, entries: tl.tensor, k: int) -> tl.tuple:
    """The k largest of the set `entries` [ROWS, WORDS], earliest first among ties, and how many precede each word."""
    spare = tl.full(() if entries.shape[0] == 1 else (entries.shape[0], 1), k, tl.int32)
    # What is in, what ties so far, the places left, and at least the number of those that tie.
    state = (tl.zeros_like(entries), entries, spare, spare + 2**16)
    for bit in tl.static_range(len(keys) - 1, len(keys) - 16, -2):
        state = _settle_two_bits(state, keys[bit], keys[bit - 1])
    if len(keys) > 16:
        # Few of float32's last bits matter as a rule, and a loop ends early. It also compiles far sooner.
        rest, left = keys[:16], 8
        while (tl.max(state[3] - state[2] + tl.zeros((1, 1), tl.int32)) > 0) & (left > 0):
            state = _settle_two_bits(state, rest[15], rest[14])
            rest, left = rest[:2] + rest[:14], left - 1
    above, tied, spare, _ = state
    # Fewer than 2¹² are above, so one scan counts both sets.
    counts = count_bits(tied) << 12 | count_bits(above)
    before = tl.cumsum(counts, 1) - counts
    ties_before = tl.minimum(before >> 12, spare)
    return above | _lowest(tied, spare - ties_before), (before & 4095) + ties_before
