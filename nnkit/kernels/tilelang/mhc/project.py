"""fn·flatten(x) and Σx², stream by stream, in float32."""

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.mhc.patches import along_fn, count_patches, mixes_at_once, own_patch, tokens_at_once
from nnkit.kernels.tilelang.operands import Number, whole
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled


@T.macro
def _project(
    team: Team,
    x: Row,
    fn: Row,
    partials: Row,
    tokens: Expr,
    tile: int,
    group: int,
    mixes: int,
    streams: int,
    width: int,
) -> None:
    patch = own_patch(team, tokens, tile, mixes // group * streams)
    stream, first_mix = T.truncmod(patch.part, streams), T.truncdiv(patch.part, streams) * group
    # For each token, its mixes and then its squares.
    sums = filled(tile * (group + 1))
    for column in team.columns(width):
        xs = patch.load(x, streams * width, stream * width + column)
        for at, cell in team.cells(tile):
            sums[at * (group + 1) + group] += xs[at, cell] * xs[at, cell]
        for mix in T.unroll(group):
            weights = fn.load(((first_mix + mix) * streams + stream) * width + column)
            for at, cell in team.cells(tile):
                sums[at * (group + 1) + mix] += xs[at, cell] * weights[0, cell]
    team.sum(sums)
    for at in T.unroll(tile):
        if team.lane == 0 and patch.has(at):
            start = ((patch.first + at) * streams + stream) * (mixes + 1)
            for mix in T.unroll(group):
                partials[start + first_mix + mix] = sums[at * (group + 1) + mix]
            if first_mix == 0:
                partials[start + mixes] = sums[at * (group + 1) + group]


def project(x: Tensor, fn: Tensor) -> Tensor:
    """[T, n, mixes + 1]: each stream's share of the projection, and then its sum of squares."""
    (streams, width), tokens, mixes, group = x.shape[-2:], x.shape[:-2].numel(), len(fn), mixes_at_once(len(fn))
    partials, tile = x.new_empty(tokens, streams, mixes + 1, dtype=torch.float32), tokens_at_once(x, group + 1)
    rows, operands = count_patches(tokens, tile, mixes // group * streams), whole(x=x, fn=fn, partials=partials)
    sizes = {"tile": tile, "group": group, "mixes": mixes, "streams": streams, "width": width}
    run(_project, rows, along_fn(width), **operands, tokens=Number(tokens), **sizes)
    return partials
