"""What each row asks of the sampler: its settings, and its random number."""

from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl


class Request(NamedTuple):
    """A tensor has a setting for each row. Where it is None, all share the number. `most` is at most the vocabulary."""

    top_ks: Tensor | None
    temperatures: Tensor | None
    top_ps: Tensor | None
    min_ps: Tensor | None
    most: int
    temperature: float
    top_p: float
    min_p: float


@triton.jit
def setting(settings_ptr: tl.tensor, shared: float, row: tl.tensor) -> tl.tensor:
    return tl.full(row.shape, shared, tl.float32) if settings_ptr is None else tl.load(settings_ptr + row)


@triton.jit
def as_heat(temperature: tl.tensor) -> tl.tensor:
    """One whose reciprocal is positive, which that of -0 or of a huge number is not."""
    return tl.minimum(tl.abs(temperature.to(tl.float32)), 2.0**126)


@triton.jit
def top_k_of(top_ks_ptr: tl.tensor, most: int, vocabulary: int, row: tl.tensor) -> tl.tensor:
    """The vocabulary where there is no limit, and 0 where the row's own is out of range."""
    top_k = tl.full(row.shape, most, tl.int32)
    if top_ks_ptr is not None:
        own = tl.load(top_ks_ptr + row).to(tl.int64)
        top_k = tl.where((own == 0) | (own == -1), vocabulary, tl.minimum(tl.maximum(own, 0), vocabulary)).to(tl.int32)
    return top_k


@triton.jit
def shares_of(pointers: tl.tuple, shared: tl.tuple, top_k: tl.tensor, row: tl.tensor) -> tl.tuple:
    """A row's temperature, top-p and lowest tempered logit, and whether they are valid. If not, it is greedy."""
    temperature = setting(pointers[0], shared[0], row)
    top_p, min_p = setting(pointers[1], shared[1], row), setting(pointers[2], shared[2], row)
    valid = (top_k > 0) & (temperature >= 0) & (temperature < float("inf"))
    valid &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    temperature = tl.where(valid, as_heat(temperature), 0.0)
    return temperature, top_p.to(tl.float32), tl.minimum(tl.log(tl.where(valid, min_p.to(tl.float32), 0.0)), 0.0), valid


@triton.jit
def _split_mix(state: tl.tensor) -> tl.tensor:
    """One step of SplitMix64, on uint64."""
    bits = state + 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def random_share(seeds_ptr: tl.tensor, positions_ptr: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The row's random number, as a uint64 share of 2⁶⁴."""
    bits = _split_mix(tl.load(seeds_ptr + row).to(tl.int64).to(tl.uint64))
    if positions_ptr is not None:
        bits = _split_mix(bits ^ tl.load(positions_ptr + row).to(tl.int64).to(tl.uint64))
    return bits << 1
