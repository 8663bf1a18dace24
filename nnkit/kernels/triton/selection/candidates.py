"""One selection among as many candidates as a program's registers hold.

The candidates are a row's whole window, or the groups of it that an earlier selection listed.
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.selection.planes import count_bits, largest, low_bits, ordered, to_planes
from nnkit.kernels.triton.selection.window import last_vector, load_runs


@triton.jit
def piece_starts(
    groups_ptr: tl.tensor, row: tl.tensor, k: int, stop: tl.tensor, GROUP: tl.constexpr, WORDS: tl.constexpr
) -> tl.tuple:
    """A word is one or more pieces of neighbours. This is the first place [ROWS, WORDS] of each."""
    first = tl.broadcast_to(tl.arange(0, WORDS)[None, :] * 32, (row.shape[0], WORDS))
    if groups_ptr is None:
        starts = (first,)
    else:
        starts = ()
        for within in tl.static_range(0, 32, GROUP):
            slot = (first + within) // GROUP
            group = tl.load(groups_ptr + row * k + slot, slot < k, other=0)
            starts += (tl.where(slot < k, group * GROUP + (first + within) % GROUP, stop),)
    return starts


@triton.jit
def _load(window: tl.tuple, starts: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    """The planes of the pieces at `starts`, and the set of those places that are entries."""
    PIECE: tl.constexpr = 32 // len(starts)
    _, lead, stop = window
    last, words, entries = last_vector(window, BITS), (), tl.zeros_like(starts[0])
    for piece in tl.static_range(len(starts)):
        start = starts[piece]
        words += load_runs(window, last, start, BITS, PIECE * BITS // 128)
        entries |= (low_bits(stop - start, PIECE) ^ low_bits(lead - start, PIECE)) << piece * PIECE
    return to_planes(words), entries


@triton.jit
def choose(window: tl.tuple, starts: tl.tuple, exists: tl.tensor, k: int, NAN: tl.constexpr) -> tl.tuple:
    """The set of the k best, the slot of each word's first, and which rows choose nothing because of a NaN."""
    DTYPE: tl.constexpr = window[0].dtype.element_ty
    planes, entries = _load(window, starts, DTYPE.primitive_bitwidth)
    keys, nan = ordered(planes, DTYPE.fp_mantissa_width)
    has_nan = tl.zeros_like(exists)
    if NAN == "skip":
        entries &= nan ^ -1
    elif NAN != "highest":
        has_nan = tl.max((nan & entries != 0).to(tl.int32), 1, keep_dims=True) > 0
        if NAN == "abort":
            tl.device_assert(has_nan == 0, "input: expected no NaN between begin and end")
        entries = tl.where(has_nan, 0, entries)
    chosen, slot = largest(keys, tl.where(exists, entries, 0), k)
    return chosen, slot, has_nan


@triton.jit
def pop_first(chosen: tl.tensor, starts: tl.tuple) -> tl.tuple:
    """The place of each word's first chosen value, and the set without those."""
    PIECE: tl.constexpr = 32 // len(starts)
    rest = chosen & (chosen - 1)
    bit, start = count_bits((chosen - 1) ^ rest), starts[0]
    for piece in tl.static_range(1, len(starts)):
        start = tl.where(bit >= piece * PIECE, starts[piece] - piece * PIECE, start)
    return start + bit, rest
