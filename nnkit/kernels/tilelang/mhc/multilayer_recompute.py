"""mhc_multilayer_recompute: a thread's columns of the streams stay in registers through several layers."""

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import over_streams, run
from nnkit.kernels.tilelang.mhc.post import updated
from nnkit.kernels.tilelang.mhc.pre_apply_mix import mixed
from nnkit.kernels.tilelang.operands import reads, writes
from nnkit.kernels.tilelang.team import Row, Team

# The layers are unrolled, so a longer run is cut into launches that bound compile time and registers.
_LAYERS_PER_LAUNCH = 10


@T.macro
def _recompute(team: Team, x: Row, mixes: int, updates: int, streams: int, width: int, **rows: Row) -> None:
    """`rows` has the layers' operands, with the layer's number at the end of each name."""
    for column in team.columns(width):
        xs, ys = x.load(column, streams, width), [rows[f"y{layer}"].load(column) for layer in range(updates)]
        for layer in list(range(max(mixes, updates))):
            if layer < mixes:
                rows[f"input{layer}"].store(column, mixed(team, xs, rows[f"pre{layer}"], streams))
            if layer < updates:
                values = updated(team, xs, ys[layer], rows[f"post{layer}"], rows[f"comb{layer}"], streams)
                for stream, cell in team.cells(streams):
                    xs[stream, cell] = T.cast(T.cast(values[stream, cell], x.dtype), "float32")
                rows[f"out{layer}"].store(column, values, width)


def _numbered(layers: slice, **lists: list[Tensor]) -> dict[str, Tensor]:
    return {f"{name}{at}": tensor for name, tensors in lists.items() for at, tensor in enumerate(tensors[layers])}


def multilayer_recompute_forward(
    x: Tensor, pres: list[Tensor], ys: list[Tensor], posts: list[Tensor], combs: list[Tensor], outputs: list[Tensor]
) -> None:
    (tokens, split, sizes), inputs, residuals = over_streams(x), outputs[: len(pres)], outputs[len(pres) :]
    split = split._replace(resident=2 if x.shape[-2] <= 4 else 1)
    for start in range(0, max(len(pres), len(ys)), _LAYERS_PER_LAUNCH):
        layers = slice(start, start + _LAYERS_PER_LAUNCH)
        operands = reads(x=residuals[start - 1] if start else x)
        operands |= reads(**_numbered(layers, pre=pres, post=posts, comb=combs, y=ys))
        operands |= writes(**_numbered(layers, input=inputs, out=residuals))
        run(_recompute, tokens, split, **operands, mixes=len(pres[layers]), updates=len(ys[layers]), **sizes)
