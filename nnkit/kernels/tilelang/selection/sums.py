"""Exact sums of integers across a team, whose warps can exchange only float32."""

import tilelang.language.common as T
from nnkit.kernels.tilelang.plan import WARP
from nnkit.kernels.tilelang.team import Expr, Team, filled

# Float32 holds the sum of 1024 threads' digits. The last digit takes all the bits that are left.
_DIGITS, _DIGIT_BITS = 4, 14


@T.macro
def exact_sum(team: Team, value: Expr) -> Expr:
    """The total of the threads' int64 values, which are not negative."""
    digits, total = T.alloc_local((_DIGITS,), "float32"), filled(1, T.int64(0), "int64")
    for at in list(range(_DIGITS)):
        high = value >> at * _DIGIT_BITS
        digits[at] = T.cast(T.cast(high if at == _DIGITS - 1 else high & 2**_DIGIT_BITS - 1, "int32"), "float32")
    team.sum(digits)
    for at in list(range(_DIGITS)):
        total[0] += T.cast(T.cast(digits[at], "int32"), "int64") << at * _DIGIT_BITS
    return total[0]


@T.macro
def sum_before(team: Team, count: Expr) -> Expr:
    """The total of the int32 counts of the threads before this one, in a team that is its whole program."""
    before, together = filled(1, 0, "int32"), filled(1, count, "int32")
    for distance in [1 << bit for bit in range(min(team.lanes, WARP).bit_length() - 1)]:
        other = team.shuffle(together[0], distance)
        before[0] += T.Select((team.lane & distance) != 0, other, 0)
        together[0] += other
    if team.lanes > WARP:
        if team.lane % WARP == 0:
            team.exchange[team.lane // WARP] = T.cast(together[0], "float32")
        T.sync_threads()
        for warp in T.serial(team.lane // WARP):
            before[0] += T.cast(team.exchange[warp], "int32")
        T.sync_threads()
    return before[0]
