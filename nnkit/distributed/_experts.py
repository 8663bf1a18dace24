"""Expert parallelism: the experts stay with their owners, and the tokens come to them."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from nnkit import ops
from nnkit._autograd import first_order, needs_grad
from nnkit._precision import product_dtype
from nnkit._shards import local_part, rows_like, sum_over
from nnkit._torch import disable_compile
from nnkit.distributed._exchange import Route, exchange, sum_rows, swap_notes, take_rows
from nnkit.functional.moe.expert_load import add_counts
from nnkit.functional.moe.experts import check_moe_experts
from nnkit.modules._roles import LikeExperts
from nnkit.modules.moe import Experts


class _Exchanging:
    """Experts whose matrices are DTensors, split by expert along their mesh's last dimension."""

    gate_up_proj: Any
    down_proj: Any
    num_experts: int
    param_dtype: torch.dtype | None

    def _limit(self) -> float | None:
        raise NotImplementedError

    def _run(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        matrices = [self.gate_up_proj, self.down_proj]
        with self._precision():
            check_moe_experts(x, matrices[0], matrices[1], indices, weights, self._limit())
            tokens = x.reshape(-1, x.shape[-1]).to(product_dtype(x))
            return self._routed(tokens, indices.flatten(), weights.flatten(), indices.shape[-1], matrices).view(x.shape)

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        """Under autocast the kernels round the matrices themselves, so no copy is kept for backward."""
        device = self.down_proj.device.type
        if self.param_dtype in (None, torch.float32) or torch.is_autocast_enabled(device):
            return contextlib.nullcontext()
        return torch.autocast(device, self.param_dtype)

    def _routed(self, tokens: Tensor, indices: Tensor, weights: Tensor, top_k: int, matrices: list[Any]) -> Tensor:
        mesh = matrices[0].device_mesh
        group = mesh.get_group(mesh.ndim - 1)
        ranks = group.size()
        share = -(-self.num_experts // ranks)

        # A slot is one of a token's choices. They go in the order of their owners, and the skipped ones sort last.
        routed = (indices >= 0) & (indices < self.num_experts)
        owners, slots = (indices.long() // share).where(routed, ranks).sort(stable=True)
        sources = slots // top_k
        # A token travels with the first of its slots at each owner.
        leads = (sources != sources.roll(1)) | (owners != owners.roll(1))
        leads[:1] = True
        notes = owners.new_zeros(4, ranks)
        add_counts(notes[:2], torch.stack([owners.where(leads, -1), owners]))
        notes[2], notes[3] = needs_grad(tokens), needs_grad(weights)
        sent, received = swap_notes(notes, group)
        token_route, slot_route = (Route(group, sent[kind], received[kind]) for kind in range(2))
        # A rank that wants no gradient, as for a blank batch, must still return those of the others.
        tokens, weights = (
            each.detach().requires_grad_() if any(wanted) and not each.requires_grad else each
            for each, wanted in zip((tokens, weights), received[2:], strict=True)
        )

        slots, leads = slots[: sum(slot_route.sent)], leads[: sum(slot_route.sent)]
        travellers = sources[(~leads).byte().argsort(stable=True)[: sum(token_route.sent)]]
        labels = slot_route.carry((indices[slots] % share * 2 + leads).int())
        arrived = exchange(take_rows(tokens, travellers), token_route)
        slot_weights = exchange(weights.index_select(0, slots), slot_route)

        # One row a slot: with a token's whole list, the kernels would keep room for other ranks' slots too.
        places = (labels % 2).cumsum(0) - 1
        results = self._own_experts(take_rows(arrived, places), labels // 2, slot_weights, matrices)
        returned = exchange(sum_rows(results, places, len(arrived)), token_route.back())
        return sum_rows(returned, travellers, len(tokens))

    def _own_experts(self, rows: Tensor, experts: Tensor, weights: Tensor, matrices: list[Any]) -> Tensor:
        gate_up_proj, down_proj = (_OwnPart.apply(matrix) for matrix in matrices)
        if len(down_proj):
            return ops.moe_experts(rows, gate_up_proj, down_proj, experts[:, None], weights[:, None], self._limit())
        # All of these are empty, but backward must reach each of them here as it does on the other ranks.
        return (rows + weights[:, None] + gate_up_proj.sum() + down_proj.sum()).to(rows.dtype)


class ShardedExperts(_Exchanging, Experts):
    def _limit(self) -> float | None:
        return self.limit

    @disable_compile
    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        return self._run(x, indices, weights)


class _ShardedPatch(_Exchanging):
    @disable_compile
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # A float32 norm may feed 16-bit experts.
        with self._precision():
            x = hidden_states.to(product_dtype(self.gate_up_proj))
        return self._run(x, top_k_index, top_k_weights).to(hidden_states.dtype)


@functools.cache
def sharded_class(kind: Any) -> type:
    """A patched model's experts keep their class's name and bases, by which the model initialises and saves them."""
    if not issubclass(kind, LikeExperts):
        return ShardedExperts
    return type(kind.__name__, (_ShardedPatch, kind), {"_limit": kind._limit})


class _OwnPart(torch.autograd.Function):
    """A DTensor's local part. Its gradient, which sums over the ranks' losses, becomes their mean as FSDP's does."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        ctx.matrix = matrix
        return local_part(matrix).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        mesh = ctx.matrix.device_mesh
        return rows_like(sum_over(grad.contiguous().div_(mesh.size()), mesh, range(mesh.ndim - 1)), ctx.matrix)
