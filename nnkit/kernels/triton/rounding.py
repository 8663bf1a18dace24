"""Stochastic rounding, which keeps an update smaller than a 16-bit weight's spacing from being lost."""

import triton
import triton.language as tl


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(2):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    return bits ^ (bits >> 16)


@triton.jit
def round_stochastically(
    value: tl.tensor, seed: tl.tensor, row: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """A float32 value that DTYPE holds exactly, with the same noise as the definition draws."""
    DROPPED: tl.constexpr = 13 if tl.float16 == DTYPE else 16
    key = _scramble(_scramble(seed.to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
    noise = _scramble(_scramble(_scramble(row.to(tl.uint32)) ^ key) ^ column.to(tl.uint32)) & (2**DROPPED - 1)
    lifted = value
    if tl.float16 == DTYPE:
        lift = tl.where(tl.abs(value) < 2.0**-14, tl.where(value < 0, -(2.0**-14), 2.0**-14), 0.0)
        lifted += lift
    rounded = ((lifted.to(tl.uint32, bitcast=True) + noise) >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
    if tl.float16 == DTYPE:
        rounded -= lift
    return tl.where(value == value, rounded, value)
