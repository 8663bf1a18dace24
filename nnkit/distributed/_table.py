"""Row-sharded Engram tables: ids go to the rows' owners, and the rows come back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nnkit import _checks as check
from nnkit._autograd import first_order
from nnkit._shards import first_row, local_part, rows_like
from nnkit._torch import disable_compile
from nnkit.distributed._exchange import Route, exchange, summed, swap_notes, take_rows
from nnkit.functional.engram.lookup import list_rows
from nnkit.modules._engram_table import EngramTable
from nnkit.ops.engram.lookup import engram_lookup, row_backend


class ShardedTable(EngramTable):
    """An `EngramTable` whose tensors are DTensors, split by row along their mesh's last dimension."""

    weight: Any
    param_dtype: torch.dtype | None

    @disable_compile
    def forward(self, rows: Tensor) -> Tensor:
        check.tensor("rows", rows, (...,), dtypes=check.INDICES, device=self.weight.device)
        self._allow_wide_gradient()
        wanted, places = rows.flatten().long().unique(return_inverse=True)
        route = self._route(wanted)
        asked = route.carry(wanted.int()).long() - first_row(self.weight)
        if self.scale is None:
            own = _OwnRows.apply(self.weight, asked, self.sparse, self.param_dtype or self.weight.dtype)
            found = take_rows(exchange(own, route.back()), places)
        else:
            found = self._dequantized(asked, route.back(), places)
        return found.view(*rows.shape, self.row_width)

    def _route(self, wanted: Tensor) -> Route:
        """Where these ascending ids go. One that is out of range raises on every rank that would wait for it."""
        mesh = self.weight.device_mesh
        group = mesh.get_group(mesh.ndim - 1)
        starts = torch.arange(group.size() + 1, device=wanted.device) * -(-self.num_rows // group.size())
        counts = torch.searchsorted(wanted, starts.clamp(max=self.num_rows)).diff()
        strays = len(wanted) - counts.sum()
        for dim in range(mesh.ndim - 1):
            dist.all_reduce(strays, group=mesh.get_group(dim))
        (sent, _), (received, all_strays) = swap_notes(torch.stack([counts, strays.expand_as(counts)]), group)
        if any(all_strays):
            own = wanted[(wanted < 0) | (wanted >= self.num_rows)]
            found = int(own[0]) if len(own) else "one beyond them on another rank"
            raise ValueError(f"rows: expected ids from 0 to {self.num_rows - 1}, got {found}")
        return Route(group, sent, received)

    def _dequantized(self, asked: Tensor, route: Route, places: Tensor) -> Tensor:
        """FP8 rows travel as their bytes, with their scales behind them."""
        parts = [local_part(each).view(torch.uint8).index_select(0, asked) for each in self._tensors()]
        arrived = route.carry(torch.cat(parts, 1))
        if not len(arrived):
            return arrived.new_empty(0, self.row_width, dtype=torch.bfloat16)
        codes, scales = (part.contiguous() for part in arrived.tensor_split([self.row_width], 1))
        return engram_lookup(places.unsqueeze(-1), codes.view(check.FP8), scales)


class _OwnRows(torch.autograd.Function):
    """Rows of a DTensor's local part. Their gradient becomes the mean over the ranks' losses, as FSDP's does."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, sparse: bool, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table, ctx.sparse, ctx.backend = table, sparse, row_backend(local_part(table))
        return local_part(table).index_select(0, ids).to(dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        table, (ids,), mesh = ctx.table, ctx.saved_tensors, ctx.table.device_mesh
        for dim in range(mesh.ndim - 1):
            ids, grad = _from_all_replicas(ids, grad, mesh.get_group(dim))
        values = grad.to(table.dtype) / mesh.size()
        if ctx.sparse:
            return list_rows(values, ids + first_row(table), len(table)), None, None, None
        return rows_like(summed(ctx.backend, values, ids, len(local_part(table))), table), None, None, None


def _from_all_replicas(ids: Tensor, grad: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Every replica's list, in the same order on each. That is far less than their shards' dense gradients."""
    (sent,), (received,) = swap_notes(ids.new_full((1, group.size()), len(ids)), group)
    route = Route(group, sent, received)
    return route.carry(ids.int().repeat(group.size())).long(), route.carry(grad.repeat(group.size(), 1))
