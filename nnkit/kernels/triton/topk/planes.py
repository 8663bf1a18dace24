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


@triton.jit
def _exchange(low: tl.tensor, high: tl.tensor, SHIFT: tl.constexpr) -> tl.tuple:
    """Swap the odd fields of `low` with the even fields of `high`. A field is SHIFT bits."""
    EVEN: tl.constexpr = (2**32 - 1) // (2**SHIFT + 1)
    if INTERPRETED or not target_info.is_cuda():
        moved = ((low >> SHIFT) ^ high) & EVEN
        low, high = low ^ (moved << SHIFT), high ^ moved
    elif SHIFT >= 8:
        evens, odds = (0x5410, 0x7632) if SHIFT == 16 else (0x6240, 0x7351)
        code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        low, high = (
            tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, evens], tl.int32, True, 1),
            tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, odds], tl.int32, True, 1),
        )
    else:
        # The first operand where the third has ones, else the second. The compiler would take two instructions.
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE4;"
        low, high = (
            tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high << SHIFT, EVEN], tl.int32, True, 1),
            tl.inline_asm_elementwise(code, "=r,r,r,r", [low >> SHIFT, high, EVEN], tl.int32, True, 1),
        )
    return low, high


@triton.jit
def _exchange_all(words: tl.tuple, SHIFT: tl.constexpr, GAP: tl.constexpr) -> tl.tuple:
    result = ()
    for block in tl.static_range(0, len(words), 2 * GAP):
        lows, highs = (), ()
        for i in tl.static_range(block, block + GAP):
            low, high = _exchange(words[i], words[i + GAP], SHIFT)
            lows, highs = lows + (low,), highs + (high,)
        result += lows + highs
    return result


@triton.jit
def to_planes(words: tl.tuple) -> tl.tuple:
    """32 values, in 16 or 32 words as they lie in memory, as planes from the lowest bit to the sign."""
    for stage in tl.static_range(5):
        # With two values a word, the first stage's gap holds the lowest bit of a value's number until the last.
        words = _exchange_all(words, 16 >> stage, 16 >> stage if len(words) == 32 else 8 >> stage % 4)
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
def largest(keys: tl.tuple, tied: tl.tensor, k: int) -> tl.tuple:
    """The k largest of the set `tied` [ROWS, WORDS], earliest first among ties, and how many precede each word."""
    above, spare = tl.zeros_like(tied), tl.zeros((tied.shape[0], 1), tl.int32) + k
    for bit in tl.static_range(len(keys) - 1, -1, -1):
        ones = tied & keys[bit]
        count = tl.sum(count_bits(ones), 1, keep_dims=True)
        # All ones if every one of them is in, and the search goes on among the zeros.
        fit = (count - spare) >> 31
        above |= ones & fit
        tied &= keys[bit] ^ fit
        spare -= count & fit
    # Fewer than 2¹² are above, so one scan counts both sets.
    counts = count_bits(tied) << 12 | count_bits(above)
    before = tl.cumsum(counts, 1) - counts
    ties_before = tl.minimum(before >> 12, spare)
    return above | _lowest(tied, spare - ties_before), (before & 4095) + ties_before
