"""`require_valid_ranges` in one launch. It comes before the kernels that would read past the keys."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import ASSERTING, FUSING, cdiv


@jit_kernel(do_not_specialize=["count", "ranges", "tokens", "max_range", "length"])
def _check_ranges(ranges_ptr: tl.tensor, count: int, ranges: int, tokens: int, max_range: int, length: int) -> None:
    at = tl.minimum(tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128), count - 1)
    begin, end = tl.load(ranges_ptr + 2 * at), tl.load(ranges_ptr + 2 * at + 1)
    fits = (begin >= 0) & (begin <= end) & (end <= length) & (end - begin <= max_range)
    tl.device_assert(fits, "ranges: expected 0 <= begin <= end <= the number of keys, and end - begin <= max_range")
    growth = end - tl.load(ranges_ptr + 2 * (at - ranges) + 1, at // ranges % tokens > 0, other=end)
    tl.device_assert((growth == 0) | (growth == 1), "ranges: expected each end to grow by 0 or 1 from token to token")


def check_ranges(ranges: Tensor, max_range: int, length: int) -> None:
    count, (tokens, each) = ranges.shape[:-1].numel(), ranges.shape[-3:-1]
    if count:
        _check_ranges[(cdiv(count, 128),)](ranges, count, each, tokens, max_range, length, **ASSERTING, **FUSING)
