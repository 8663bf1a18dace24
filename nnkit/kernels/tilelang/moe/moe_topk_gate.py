"""moe_topk_gate on logits [T, E]. A team of up to a warp takes a token."""

from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.moe.best_experts import Ranking, rank_key
from nnkit.kernels.tilelang.moe.normalize_weight import divisor_of, through_normalising
from nnkit.kernels.tilelang.moe.scoring import Scoring
from nnkit.kernels.tilelang.operands import reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled


def _biased(scoring: Scoring, bias: Row | None, expert: Expr) -> Expr:
    score = scoring.score(expert)
    return score if bias is None else score + bias[expert]


@T.macro
def _keep_best_groups(
    team: Team, keys: Local, scoring: Scoring, bias: Row | None, experts: int, groups: int, top_groups: int
) -> None:
    size, group_keys = experts // groups, filled(team.slots(groups))
    for slot, group in team.items(groups):
        best = filled(2, -T.infinity("float32"))
        for member in T.serial(size):
            value = _biased(scoring, bias, group * size + member)
            key = rank_key(value)
            best[1] = T.max(best[1], T.min(best[0], key))
            best[0] = T.max(best[0], key)
        group_keys[slot] = rank_key(best[0] + best[1])
    ranking, kept = Ranking(team, group_keys, groups), filled(team.slots(experts), -T.infinity("float32"))
    for _ in T.serial(top_groups):
        chosen = ranking.take_next()
        for slot, expert in team.items(experts):
            if expert // size == chosen:
                kept[slot] = keys[slot]
    for slot, _expert in team.items(experts):
        keys[slot] = kept[slot]


def _is_expert(index: Expr, experts: int) -> Expr:
    return T.And(index >= 0, index < experts)


@T.macro
def _moe_topk_gate_forward(
    team: Team,
    logits: Row,
    mask: Row | None,
    replayed: Row | None,
    weights: Row,
    indices: Row,
    bias: Row | None,
    route_scale: Expr,
    experts: int,
    top_k: int,
    kind: str,
    normalize: bool,
    groups: int,
    top_groups: int,
) -> None:
    scoring, scores, chosen = Scoring(team, logits, experts, kind), filled(top_k), T.alloc_var("int64")
    if replayed is None:
        keys = filled(team.slots(experts))
        for slot, expert in team.items(experts):
            keys[slot] = _biased(scoring, bias, expert)
            keys[slot] = rank_key(keys[slot])
        if groups > 1:
            _keep_best_groups(team, keys, scoring, bias, experts, groups, top_groups)
        ranking = Ranking(team, keys, experts)
    for rank in T.unroll(top_k):
        chosen = T.cast(ranking.take_next() if replayed is None else replayed[rank], "int64")
        if mask is not None and mask[0] == 0:
            chosen = T.int64(-1)
        if _is_expert(chosen, experts):
            scores[rank] = scoring.score(chosen)
        if team.lane == 0:
            indices[rank] = chosen
    divisor = divisor_of(scores, top_k) if normalize else 1.0
    if team.lane == 0:
        for rank in T.unroll(top_k):
            weights[rank] = route_scale * (scores[rank] / divisor)


@T.macro
def _moe_topk_gate_backward(
    team: Team,
    logits: Row,
    grad: Row,
    indices: Row,
    out: Row,
    route_scale: Expr,
    experts: int,
    top_k: int,
    kind: str,
    normalize: bool,
) -> None:
    scoring, scores, grads = Scoring(team, logits, experts, kind), filled(top_k), filled(top_k)
    chosen, through_sum, filled_slots = filled(top_k, -1, "int32"), filled(1), filled(1, 0, "int32")
    for rank in T.unroll(top_k):
        if _is_expert(indices[rank], experts):
            chosen[rank] = T.cast(indices[rank], "int32")
            scores[rank], grads[rank] = scoring.score(chosen[rank]), route_scale * grad[rank]
    if normalize and top_k > 1:
        through_normalising(grads, scores, top_k)
    elif normalize:
        grads[0] /= divisor_of(scores, top_k)
    for rank in T.unroll(top_k):
        if chosen[rank] >= 0:
            grads[rank] *= scoring.slope(chosen[rank], scores[rank])
            through_sum[0] -= grads[rank]
            filled_slots[0] += 1
    for expert in team.columns(experts):
        total = filled(1)
        # A masked token has no filled slot, and its logits may be anything.
        if kind == "softmax" and filled_slots[0] > 0:
            total[0] = through_sum[0] * scoring.score(expert)
        # A replay may name an expert twice.
        for rank in T.unroll(top_k):
            total[0] += T.Select(chosen[rank] == expert, grads[rank], 0.0)
        out[expert] = total[0]


def moe_topk_gate_forward(
    logits: Tensor,
    top_k: int,
    scoring: str,
    bias: Tensor | None,
    route_scale: float,
    normalize: bool,
    num_groups: int,
    top_groups: int,
    mask: Tensor | None,
    replayed: Tensor | None,
    save: bool,
    weights: Tensor,
    indices: Tensor,
    chosen: Tensor,
) -> None:
    operands = reads(logits=logits, mask=mask, replayed=replayed) | writes(weights=weights, indices=indices)
    operands |= whole(bias=bias) | {"groups": num_groups, "top_groups": top_groups}
    _run(_moe_topk_gate_forward, logits, top_k, scoring, route_scale, normalize, operands)
    if save:
        chosen.copy_(indices)


def moe_topk_gate_backward(
    grad: Tensor, logits: Tensor, indices: Tensor, scoring: str, route_scale: float, normalize: bool, out: Tensor
) -> None:
    operands = reads(logits=logits, grad=grad, indices=indices) | writes(out=out)
    _run(_moe_topk_gate_backward, logits, indices.shape[-1], scoring, route_scale, normalize, operands)


def _run(
    body: Any, logits: Tensor, top_k: int, kind: str, route_scale: float, normalize: bool, operands: dict[str, Any]
) -> None:
    experts = logits.shape[-1]
    settings = {"route_scale": route_scale, "experts": experts, "top_k": top_k, "kind": kind, "normalize": normalize}
    run(body, logits.shape[:-1].numel(), Split(experts), **operands, **settings)
