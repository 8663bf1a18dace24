"""Reads any stretch of any row in aligned vectors of 16 bytes.

A row's window starts at the vector that holds its first entry. Places count from there, and the entries
are those from `lead` up to `stop`. A window is the tuple (pointer, lead, stop).
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import registers


class Rows(NamedTuple):
    """Rows of adjacent values. The first starts `shift` values into `base`, which is aligned."""

    base: Tensor
    shift: int
    stride: int
    length: int
    height: int

    @property
    def places(self) -> int:
        """The most that a window can have."""
        vector = 16 // self.base.element_size()
        return self.length + (vector - 1 if self.stride % vector else self.shift)


def as_rows(input: Tensor) -> Rows:
    """The rows of input [..., N]. Neither their distance nor their alignment calls for a copy."""
    base = input if input.ndim == 2 else input.reshape(-1, input.shape[-1])
    shift = base.data_ptr() % 16 // base.element_size()
    if base.stride(1) != 1 or shift > base.storage_offset():
        base, shift = base.clone(memory_format=torch.contiguous_format), 0
    height, length = base.shape
    aligned = base.as_strided((1,), (1,), base.storage_offset() - shift) if shift else base
    return Rows(aligned, shift, base.stride(0), length, height)


@triton.jit
def row_range(begin_ptr: tl.tensor, end_ptr: tl.tensor, row: tl.tensor, length: int) -> tl.tuple:
    """A row's `begin` and `end`, clamped to what exists."""
    begin, end = tl.zeros(row.shape, tl.int32), tl.zeros(row.shape, tl.int32) + length
    if end_ptr is not None:
        given_end = tl.load(end_ptr + row)
        end = tl.minimum(tl.maximum(given_end, 0), end).to(tl.int32)
        tl.device_assert(end == given_end, "end: expected 0 <= end <= the rows' length")
    if begin_ptr is not None:
        given_begin = tl.load(begin_ptr + row)
        begin = tl.minimum(tl.maximum(given_begin, 0), end).to(tl.int32)
        tl.device_assert(begin == given_begin, "begin: expected 0 <= begin <= end")
    return begin, end


@triton.jit
def open_window(base_ptr: tl.tensor, row_start: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    VECTOR: tl.constexpr = 128 // base_ptr.dtype.element_ty.primitive_bitwidth
    first = row_start + begin
    lead = (first & VECTOR - 1).to(tl.int32)
    # The product shows the compiler that the pointer is aligned.
    return base_ptr + (first >> (3 if VECTOR == 8 else 2)) * VECTOR, lead, lead + end - begin


@triton.jit
def last_vector(window: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """The vector [ROWS, 1, 4] that `stop` cuts. Read whole, it could pass the end of the tensor."""
    pointer, _, stop = window
    place = (stop & -(128 // BITS))[:, :, None] + tl.arange(0, 4)[None, None, :] * (32 // BITS)
    pointer, stop = (
        pointer.to(tl.pointer_type(tl.uint16 if BITS == 16 else tl.int32))[:, :, None] + place,
        stop[:, :, None],
    )
    vector = tl.load(pointer, place < stop, other=0).to(tl.int32)
    if BITS == 16:
        vector |= tl.load(pointer + 1, place + 1 < stop, other=0).to(tl.int32) << 16
    return vector


@triton.jit
def _vectors(window: tl.tuple, last: tl.tensor, start: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    pointer, _, stop = window
    pointer = pointer.to(tl.pointer_type(tl.int32)) + (start >> (3 if BITS == 16 else 2)) * 4
    return tl.load(pointer[:, :, None] + tl.arange(0, 4), (start + 128 // BITS <= stop)[:, :, None], other=last)


@triton.jit
def load_vectors(window: tl.tuple, last: tl.tensor, start: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """The vectors at places `start` [ROWS, n], as four int32 tensors. Places that are no entries hold anything."""
    return registers(tl.reshape(_vectors(window, last, start, BITS), (start.shape[0], 4 * start.shape[1])), 4)


@triton.constexpr_function
def _in_pairs(rows: int, starts: int, words: int) -> list[int]:
    return [rows, starts] + [2] * (words.bit_length() - 1)


@triton.jit
def load_runs(window: tl.tuple, last: tl.tensor, start: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """`load_vectors` for COUNT vectors from each start, as 4·COUNT tensors.

    They are one load, because Triton's time to lay out each load grows with the square of the kernel's size.
    """
    ROWS: tl.constexpr = start.shape[0]
    STARTS: tl.constexpr = start.shape[1]
    # With the starts innermost, a thread gets all the vectors of its own.
    start = tl.reshape(start[:, None, :] + tl.arange(0, COUNT)[:, None] * (128 // BITS), (ROWS, COUNT * STARTS))
    runs = tl.permute(tl.reshape(_vectors(window, last, start, BITS), (ROWS, COUNT, STARTS, 4)), (0, 2, 1, 3))
    words = (tl.reshape(runs, _in_pairs(ROWS, STARTS, 4 * COUNT)),)
    for _level in tl.static_range(len(words[0].shape) - 2):
        evens, odds = (), ()
        for i in tl.static_range(len(words)):
            even, odd = tl.split(words[i])
            evens, odds = evens + (even,), odds + (odd,)
        words = evens + odds
    return words
