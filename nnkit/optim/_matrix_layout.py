"""Where a parameter's matrices lie among this rank's rows, and how those that a shard's edge cuts are made whole."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nnkit._shards import is_distributed, local_part, split_dims


class Run(NamedTuple):
    """`count` neighbouring matrices of `height` rows. This rank holds `rows` of them, from its `first` on."""

    first: int
    rows: int
    count: int  # type: ignore[assignment]
    height: int
    # For a single matrix that is cut: each rank's rows of it, even if that is none.
    shares: tuple[int, ...] = ()

    def cut(self, count: int) -> tuple["Run", "Run"]:
        """The first `count` matrices, and the others."""
        rows = self.rows * count // self.count
        others = self._replace(first=self.first + rows, rows=self.rows - rows, count=self.count - count)
        return self._replace(rows=rows, count=count), others


def runs_of(param: Any, split: int | Sequence[int] | None, is_flat: bool) -> Sequence[Run]:
    """Unless the tensors are flat, which is to say contiguous, a run stays within the last two dimensions."""
    rows, parts = param.shape[-2], tuple(split) if isinstance(split, Sequence) else split
    if param.ndim == 2 and is_distributed(param) and (dims := split_dims(param)):
        return _runs(rows, parts, param.device_mesh.size(dims[0]), param.device_mesh.get_local_rank(dims[0]))
    runs, sheets = _runs(rows, parts, 1, 0), local_part(param).shape[:-2].numel()
    if len(runs) == 1 and is_flat and sheets:
        return [Run(0, sheets * rows, sheets * runs[0].count, runs[0].height)]
    return [run._replace(first=sheet * rows + run.first) for sheet in range(sheets) for run in runs]


@functools.cache
def _runs(rows: int, split: int | tuple[int, ...] | None, ranks: int, rank: int) -> list[Run]:
    heights = split if isinstance(split, tuple) else (split or rows,) * (rows // (split or rows))
    share, runs = -(-rows // ranks), list[Run]()
    for start, height in zip(itertools.accumulate(heights, initial=0), heights, strict=False):
        edges = [min(max(each * share, start), start + height) for each in range(ranks + 1)]
        shares, first = tuple(end - begin for begin, end in itertools.pairwise(edges)), max(start - rank * share, 0)
        if max(shares) < height:
            runs.append(Run(first, shares[rank], 1, height, shares))
        elif shares[rank] and runs and runs[-1].height == height and not runs[-1].shares:
            runs[-1] = runs[-1]._replace(rows=runs[-1].rows + height, count=runs[-1].count + 1)
        elif shares[rank]:
            runs.append(Run(first, height, 1, height))
    return runs


def on_owners(
    function: Callable[[Tensor], None], rows: Tensor, shares: list[tuple[int, ...]], mesh: Any, dim: int
) -> None:
    """Apply an in-place function of whole matrices to this rank's `rows` of them. Each is whole on one rank only."""
    group, ranks, rank = mesh.get_group(dim), mesh.size(dim), mesh.get_local_rank(dim)
    owned = [shares[len(shares) * each // ranks : len(shares) * (each + 1) // ranks] for each in range(ranks)]
    own, height = owned[rank], sum(shares[0])
    sent = [sum(matrix[rank] for matrix in matrices) for matrices in owned]
    received = [sum(matrix[source] for matrix in own) for source in range(ranks)]

    # An offloaded shard lies where the mesh's backend cannot read it.
    outgoing = rows if rows.device.type == mesh.device_type else rows.to(mesh.device_type)
    arrived = outgoing.new_empty(len(own) * height, rows.shape[1])
    dist.all_to_all_single(arrived, outgoing, received, sent, group=group)
    if own:
        whole = _transposed(arrived, list(zip(*own, strict=True)))
        del arrived
        function(whole.view(len(own), height, -1))
        arrived = _transposed(whole, own)
    dist.all_to_all_single(outgoing, arrived, sent, received, group=group)
    if outgoing is not rows:
        rows.copy_(outgoing)


def _transposed(rows: Tensor, sizes: list[tuple[int, ...]]) -> Tensor:
    """`rows` holds a table of pieces, with these sizes, line by line. The result holds it column by column."""
    pieces, columns = rows.split([size for line in sizes for size in line]), len(sizes[0])
    return torch.cat([piece for column in range(columns) for piece in pieces[column::columns] if len(piece)])
