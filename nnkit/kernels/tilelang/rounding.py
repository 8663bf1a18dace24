"""Stochastic rounding to 16 bits, with the noise of the optimizers' definitions."""

import tilelang.language.common as T
from nnkit.kernels.tilelang.team import Expr, filled, magnitude

_FLOAT32_MAX = 3.4028234663852886e38
_FLOAT16_TINY = 2.0**-14


@T.macro
def _scramble(value: Expr) -> Expr:
    """A hash of the low 32 bits."""
    bits = filled(1, T.cast(value, "uint32"), "uint32")
    for _ in T.unroll(2):
        bits[0] = (bits[0] ^ (bits[0] >> 16)) * T.uint32(0x45D9F3B)
    return bits[0] ^ (bits[0] >> 16)


def key_of_row(seed: Expr, row: Expr) -> Expr:
    return _scramble(_scramble(row) ^ _scramble(_scramble(seed) ^ T.cast(seed >> 32, "uint32")))


@T.macro
def rounded_stochastically(value: Expr, row_key: Expr, column: Expr, dtype: str) -> Expr:
    """A float32 that `dtype` holds exactly."""
    dropped, noise = 13 if dtype == "float16" else 16, _scramble(row_key ^ T.cast(column, "uint32"))
    lift = filled(1)
    if dtype == "float16" and magnitude(value) < _FLOAT16_TINY:
        lift[0] = T.Select(value < 0.0, -_FLOAT16_TINY, _FLOAT16_TINY)
    bits = (T.reinterpret(value + lift[0], "uint32") + (noise & T.uint32(2**dropped - 1))) >> dropped << dropped
    return T.Select(magnitude(value) <= _FLOAT32_MAX, T.reinterpret(bits, "float32") - lift[0], value)
