"""engram_gate, forward: x [T, n, d] and kv [T, (n + 1)·d]. The statistics are [T, n, 4]."""

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import over_streams, run
from nnkit.kernels.tilelang.operands import reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled, magnitude, sigmoid


@T.macro
def _fuse_weights(team: Team, hidden: Row, embed: Row, out: Row) -> None:
    out[0] = hidden[0] * embed[0]


def fused_weight(weight_hidden: Tensor, weight_embed: Tensor) -> Tensor:
    """The weights' float32 product, so that each token reads one and not two."""
    out = weight_hidden.new_empty(weight_hidden.shape, dtype=torch.float32)
    run(_fuse_weights, out.numel(), Split(), **reads(hidden=weight_hidden, embed=weight_embed), **writes(out=out))
    return out


def unless_masked(mask: Row | None, value: Expr, otherwise: Expr = 0.0) -> Expr:
    """A choice and not a product, because a masked token's kv may hold NaN."""
    return value if mask is None else T.Select(mask[0] != 0, value, T.cast(otherwise, "float32"))


def clamped_root(z: Expr, clamp_value: Expr) -> Expr:
    # Not a maximum, which would drop a NaN.
    return T.sqrt(T.Select(magnitude(z) < clamp_value, clamp_value, magnitude(z)))


@T.macro
def _gate_forward(
    team: Team,
    x: Row,
    kv: Row,
    mask: Row | None,
    out: Row,
    stats: Row | None,
    weight: Row,
    clamp_value: Expr,
    eps: Expr,
    streams: int,
    width: int,
) -> None:
    for stream in T.serial(streams):
        start, sums = stream * width, filled(3)
        for column in team.columns(width):
            xs, keys, weights = x.load(start + column), kv.load(start + column), weight.load(start + column)
            for cell in T.unroll(team.vector):
                sums[0] += xs[0, cell] * weights[0, cell] * keys[0, cell]
                sums[1] += xs[0, cell] * xs[0, cell]
                sums[2] += keys[0, cell] * keys[0, cell]
        team.sum(sums)
        rstd_x, rstd_key = 1.0 / T.sqrt(sums[1] / width + eps), 1.0 / T.sqrt(sums[2] / width + eps)
        z = sums[0] * rstd_x * rstd_key * width**-0.5
        root = clamped_root(z, clamp_value)
        gate = sigmoid(T.Select(z == 0.0, 0.0, T.Select(z < 0.0, -root, root)))
        if stats is not None and team.lane == 0:
            for at, value in enumerate((sums[0], gate, rstd_x, rstd_key)):
                stats[4 * stream + at] = unless_masked(mask, value)
        for column in team.columns(width):
            xs, values = x.load(start + column), kv.load(streams * width + column)
            for cell in T.unroll(team.vector):
                xs[0, cell] = unless_masked(mask, xs[0, cell] + gate * values[0, cell], xs[0, cell])
            out.store(start + column, xs)


def gate_forward(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    clamp_value: float,
    eps: float,
    mask: Tensor | None,
    save: bool,
    out: Tensor,
    stats: Tensor,
) -> None:
    tokens, split, sizes = over_streams(x)
    operands = reads(x=x, kv=kv, mask=mask) | writes(out=out, stats=stats if save else None)
    operands |= whole(weight=fused_weight(weight_hidden, weight_embed))
    run(_gate_forward, tokens, split, **operands, clamp_value=clamp_value, eps=eps, **sizes)
