"""topk_gate on scores [T, E]."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.moe.best_experts import Ranking, rank_key
from nnkit.kernels.tilelang.operands import reads, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Row, Team, filled


@T.macro
def _topk_gate(team: Team, scores: Row, out: Row, experts: int, top_k: int) -> None:
    keys = filled(team.slots(experts))
    for slot, expert in team.items(experts):
        keys[slot] = rank_key(scores[expert])
    ranking = Ranking(team, keys, experts)
    for rank in T.serial(top_k):
        chosen = ranking.take_next()
        if team.lane == 0:
            out[rank] = chosen


def topk_gate_forward(scores: Tensor, top_k: int, out: Tensor) -> None:
    experts, operands = scores.shape[-1], reads(scores=scores) | writes(out=out)
    run(_topk_gate, scores.shape[:-1].numel(), Split(experts), **operands, experts=experts, top_k=top_k)
