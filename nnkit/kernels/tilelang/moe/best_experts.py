"""Takes a team's items in order of rank: the largest key first, and of equal keys the lower number."""

import tilelang.language.common as T
from nnkit.kernels.tilelang.team import Expr, Local, Team, filled

_NONE = 2**30


def rank_key(value: Expr) -> Expr:
    """NaN ranks as +inf."""
    return T.Select(value <= T.max_value("float32"), value, T.infinity("float32"))


class Ranking:
    """`keys` holds a thread's own of `count` items, as `Team.items` deals them. `chosen[0]` is the last one taken."""

    def __init__(self, team: Team, keys: Local, count: int) -> None:
        self.team, self.keys, self.count = team, keys, count
        self.level, self.chosen = filled(1, T.infinity("float32")), filled(1, -1, "int32")

    def take_next(self) -> Expr:
        _take_next(self)
        return self.chosen[0]


@T.macro
def _take_next(self: Ranking) -> None:
    # Comparing with the last choice needs no mark on it, which -inf keys would make ambiguous.
    best, first = filled(1, -T.infinity("float32")), filled(1, _NONE, "int32")
    for slot, item in self.team.items(self.count):
        key = self.keys[slot]
        is_left = key < self.level[0] or (key == self.level[0] and item > self.chosen[0])
        if is_left and (key > best[0] or first[0] == _NONE):
            best[0], first[0] = key, item
    self.level[0] = best[0]
    self.team.reduce(self.level, T.max)
    self.chosen[0] = T.Select(best[0] == self.level[0], first[0], _NONE)
    self.team.reduce(self.chosen, T.min)
