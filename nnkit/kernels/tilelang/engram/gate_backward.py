"""engram_gate, backward, from the saved statistics [T, n, 4]: dot, gate, rstd of x and rstd of the key."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.engram.gate import clamped_root, fused_weight, unless_masked
from nnkit.kernels.tilelang.launch import over_streams, run
from nnkit.kernels.tilelang.operands import Sums, reads, whole, writes
from nnkit.kernels.tilelang.partial_sums import column_total, run_over_columns
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled, magnitude


@T.macro
def _gate_backward(
    team: Team,
    grad: Row,
    kv: Row,
    x: Row,
    mask: Row | None,
    stats: Row,
    grad_x: Row,
    grad_kv: Row,
    weight: Row,
    grad_weight: Row,
    clamp_value: Expr,
    streams: int,
    width: int,
) -> None:
    grad_gates = filled(streams)
    for column in team.columns(width):
        grads, values, for_value = grad.load(column, streams, width), kv.load(streams * width + column), team.empty()
        for cell in T.unroll(team.vector):
            for_value[0, cell] = 0.0
            for stream in T.unroll(streams):
                for_value[0, cell] += stats[4 * stream + 1] * grads[stream, cell]
                grad_gates[stream] += grads[stream, cell] * values[0, cell]
        grad_kv.store(streams * width + column, for_value)
    team.sum(grad_gates)

    for stream in T.unroll(streams):
        start = stream * width
        dot, gate, rstd_x, rstd_key = (stats[4 * stream + at] for at in range(4))
        z = dot * rstd_x * rstd_key * width**-0.5
        slope = T.Select(magnitude(z) < clamp_value, 0.0, gate * (1.0 - gate) / (2.0 * clamped_root(z, clamp_value)))
        grad_z = grad_gates[stream] * slope
        grad_dot, shrink = grad_z * rstd_x * rstd_key * width**-0.5, grad_z * z / width
        for column in team.columns(width):
            xs, keys, weights = x.load(start + column), kv.load(start + column), weight.load(start + column)
            for_x, for_key, for_weight = grad.load(start + column), team.empty(), grad_weight.load(start + column)
            for cell in T.unroll(team.vector):
                own, key, pull = xs[0, cell], keys[0, cell], grad_dot * weights[0, cell]
                for_x[0, cell] += unless_masked(mask, pull * key - shrink * rstd_x * rstd_x * own)
                for_key[0, cell] = unless_masked(mask, pull * own - shrink * rstd_key * rstd_key * key)
                for_weight[0, cell] += unless_masked(mask, grad_dot * own * key)
            grad_x.store(start + column, for_x)
            grad_kv.store(start + column, for_key)
            grad_weight.store(start + column, for_weight)


@T.macro
def _weight_grads(
    team: Team, partials: Row, count: Expr, width: int, hidden: Row, embed: Row, grad_hidden: Row, grad_embed: Row
) -> None:
    total = column_total(team, partials, count, width)
    if team.lane == 0:
        grad_hidden[0], grad_embed[0] = total * embed[0], total * hidden[0]


def gate_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    mask: Tensor | None,
    stats: Tensor,
    clamp_value: float,
    grad_x: Tensor,
    grad_kv: Tensor,
    grad_hidden: Tensor,
    grad_embed: Tensor,
) -> None:
    tokens, split, sizes = over_streams(x)
    operands = reads(grad=grad, kv=kv, x=x, mask=mask, stats=stats) | writes(grad_x=grad_x, grad_kv=grad_kv)
    operands |= whole(weight=fused_weight(weight_hidden, weight_embed))
    partials = run(
        _gate_backward,
        tokens,
        split,
        **operands,
        grad_weight=Sums(grad_hidden.numel()),
        clamp_value=clamp_value,
        **sizes,
    )
    weights = reads(hidden=weight_hidden, embed=weight_embed)
    run_over_columns(_weight_grads, partials, **weights, **writes(grad_hidden=grad_hidden, grad_embed=grad_embed))
