"""The scores of a token's logits, and their slopes."""

import tilelang.language.common as T
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled, sigmoid

# Below this logit, softplus equals exp. Further down it underflows, long before its root does.
_TAIL = -40.0


class Scoring:
    def __init__(self, team: Team, logits: Row, experts: int, kind: str) -> None:
        self.logits, self.kind = logits, kind
        if kind == "softmax":
            self.peak, self.total = _softmax_terms(team, logits, experts)

    def score(self, expert: Expr) -> Expr:
        logit = self.logits[expert]
        if self.kind == "softmax":
            return T.exp(logit - self.peak) / self.total
        if self.kind == "sigmoid":
            return sigmoid(logit)
        softplus = T.Select(logit > 20.0, logit, T.log1p(T.exp(logit)))
        return T.Select(logit < _TAIL, T.exp(logit * 0.5), T.sqrt(softplus))

    def slope(self, expert: Expr, score: Expr) -> Expr:
        """d score/d logit. For softmax, with the denominator held fixed."""
        logit = self.logits[expert]
        if self.kind == "softmax":
            return score
        if self.kind == "sigmoid":
            return score * sigmoid(-logit)
        return 0.5 * T.Select(logit < _TAIL, score, sigmoid(logit) / score)


@T.macro
def _softmax_terms(team: Team, logits: Row, experts: int) -> tuple[Expr, Expr]:
    peak, total = filled(1, -T.infinity("float32")), filled(1)
    for expert in team.columns(experts):
        peak[0] = T.max(peak[0], logits[expert])
    team.reduce(peak, T.max)
    for expert in team.columns(experts):
        total[0] += T.exp(logits[expert] - peak[0])
    team.sum(total)
    return peak[0], total[0]
