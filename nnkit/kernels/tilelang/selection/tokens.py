"""A row of logits, and the searches that narrow it by passes over it instead of a sort.

Tokens rank by their logit, and equal ones by the lower id. Their weights are integers, so that every sum is exact and
no random bits can reach a weight of 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.limits import COPY_ALIGNMENT
from nnkit.kernels.tilelang.operands import Number, whole
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.selection.sums import exact_sum
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled

# A row so wide that its team is the whole program. So a branch on the row's settings or sums parts no threads, and
# may hold barriers.
WHOLE_PROGRAM = Split(2**22, torch.float32)
# The best token's mass is the square of this. TileLang's C has floats to seven digits, which would not hold 2⁴⁰.
_ROOT = 2.0**20
# How many of a float32's leading bits can be set in a value of each dtype.
_LEADING_BITS = {"bfloat16": 16, "float16": 19, "float32": 32}

# A token's int64 weight, from its logit and its id.
Weight = Callable[[Expr, Expr], Expr]


def flat_rows(logits: Tensor) -> dict[str, Any]:
    """The arguments for `Tokens`. The vocabulary is a run-time number, so one kernel serves every model."""
    if not logits.is_contiguous() or logits.data_ptr() % COPY_ALIGNMENT:
        logits = logits.detach().clone(memory_format=torch.contiguous_format)
    return whole(logits=logits) | {"vocabulary": Number(logits.shape[-1])}


def one(logit: Expr, token: Expr) -> Expr:
    return T.int64(1)


def _only(weight: Weight, holds: Callable[[Expr, Expr], Expr]) -> Weight:
    return lambda logit, token: T.Select(holds(logit, token), weight(logit, token), T.int64(0))


class Tokens:
    """The tokens that are kept are those above `cut[0]`, and those that equal it up to the id `last[0]`."""

    def __init__(self, team: Team, logits: Row, vocabulary: Expr, coldness: Expr = 1.0) -> None:
        assert team.plan.teams == 1
        self.team, self.logits, self.coldness = team, logits, coldness
        self.first, self.count = team.row * vocabulary, filled(1, T.cast(vocabulary, "int32"), "int32")[0]
        self.cut, self.last = filled(1, -T.infinity("float32")), filled(1, self.count, "int32")
        self.best = _best(self)

    def own(self, start: Expr, stop: Expr) -> Any:
        """The loop over this thread's ids in a range."""
        return T.serial(start + self.team.lane, stop, self.team.lanes)

    def logit(self, token: Expr) -> Expr:
        """NaN reads as -inf."""
        return _without_nan(self.logits[self.first + T.cast(token, "int64")])

    def is_kept(self, logit: Expr, token: Expr) -> Expr:
        return T.Or(logit > self.cut[0], T.And(logit == self.cut[0], token <= self.last[0]))

    def tempered(self, logit: Expr) -> Expr:
        # Selecting 0 for the best keeps inf - inf and 0·inf out.
        return T.Select(logit == self.best, 0.0, (logit - self.best) * self.coldness)

    def mass(self, lowest: Expr | None = None) -> Weight:
        """Weights in proportion to the kept tokens' chances, and 0 where the tempered logit is below `lowest`."""

        def unfiltered(logit: Expr, token: Expr) -> Expr:
            return T.cast(T.exp(self.tempered(logit)) * _ROOT * _ROOT, "int64")

        kept = _only(unfiltered, self.is_kept)
        return kept if lowest is None else _only(kept, lambda logit, _: self.tempered(logit) >= lowest)

    def logprob(self, logit: Expr, total: Expr) -> Expr:
        """Of a token, among those whose mass is `total`."""
        own = self.tempered(logit) - T.log(T.cast(total, "float32") / _ROOT / _ROOT)
        return T.Select(logit > -T.infinity("float32"), own, logit)

    def total(self, weight: Weight) -> Expr:
        return _total(self, weight, 0, self.count)

    def token_past(self, weight: Weight, point: Expr) -> Expr:
        """The first id at which the running weight exceeds `point`, which is below the total."""
        return _token_past(self, weight, point)

    def keep_best(self, weight: Weight, wanted: Expr) -> None:
        """Keeps the fewest best tokens that weigh `wanted`, which is from 1 to the total."""
        _keep_best(self, weight, wanted)


@T.macro
def _without_nan(stored: Expr) -> Expr:
    value = filled(1, stored)
    value[0] = T.Select(value[0] > -T.infinity("float32"), value[0], -T.infinity("float32"))
    return value[0]


@T.macro
def _best(self: Tokens) -> Expr:
    best = filled(1, -T.infinity("float32"))
    for token in self.own(0, self.count):
        best[0] = T.max(best[0], self.logit(token))
    self.team.reduce(best, T.max)
    return best[0]


@T.macro
def _total(self: Tokens, weight: Weight, start: Expr, stop: Expr) -> Expr:
    total = filled(1, T.int64(0), "int64")
    for token in self.own(start, stop):
        total[0] += weight(self.logit(token), token)
    return exact_sum(self.team, total[0])


@T.macro
def _token_past(self: Tokens, weight: Weight, point: Expr) -> Expr:
    # Each round weighs half of the ids that are left, so all together read the row once.
    start, stop, rest = filled(1, 0, "int32"), filled(1, self.count, "int32"), filled(1, point, "int64")
    while start[0] + 1 < stop[0]:
        middle = filled(1, (start[0] + stop[0]) >> 1, "int32")
        lower = _total(self, weight, start[0], middle[0])
        if rest[0] < lower:
            stop[0] = middle[0]
        else:
            start[0] = middle[0]
            rest[0] -= lower
    return start[0]


@T.macro
def _value_of(key: Expr) -> Expr:
    """The float32 that lies `key` − 2³¹ values above 0. Past +inf it is NaN."""
    sign = T.uint32(2**31)
    bits = filled(1, T.Select(key >= sign, key - sign, (sign - key) | sign), "uint32")
    return filled(1, T.reinterpret(bits[0], "float32"))[0]


@T.macro
def _keep_best(self: Tokens, weight: Weight, wanted: Expr) -> None:
    # The cut is the largest value at which the weight from the best down reaches `wanted`. A pass settles one bit.
    key, cut, above = filled(1, T.uint32(0), "uint32"), filled(1, self.best), filled(1, T.int64(0), "int64")
    if wanted > 1:
        for bit in T.serial(_LEADING_BITS[self.logits.dtype]):
            trial = filled(1, key[0] | T.uint32(2**31) >> T.cast(bit, "uint32"), "uint32")
            pivot = _value_of(trial[0])
            if pivot <= self.best:
                reached = self.total(_only(weight, _at_least(pivot)))
                if reached >= wanted:
                    key[0], cut[0] = trial[0], pivot
                else:
                    above[0] = reached
    self.last[0] = self.token_past(_only(weight, _equal_to(cut[0])), wanted - above[0] - 1)
    self.cut[0] = cut[0]


def _at_least(value: Expr) -> Callable[[Expr, Expr], Expr]:
    return lambda logit, _: logit >= value


def _equal_to(value: Expr) -> Callable[[Expr, Expr], Expr]:
    return lambda logit, _: logit == value
