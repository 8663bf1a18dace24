"""What balancing needs of a router, be it `Router` or a patched model's: its counts, and the ranks that share it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from nnkit._shards import is_distributed, share_first
from nnkit.ops.moe.expert_load import count_once, key_for


class Balanced(nn.Module):
    """A router with a `weight`, and one of the buffers `e_score_correction_bias` and `tid2eid`."""

    # The other buffer is None or absent.
    e_score_correction_bias: Tensor | None
    tid2eid: Tensor | None
    weight: nn.Parameter
    num_experts: int
    _constant_names: tuple[str, ...] = ("tid2eid",)
    # The ranks that the weight is sharded over.
    _mesh: Any = None

    def _start_counting(self) -> None:
        # Not a buffer: DistributedDataParallel would overwrite it with rank 0's before each pass.
        self.expert_counts = torch.zeros(self.num_experts, dtype=torch.int64, device=self._counts_device())
        self._counts_key = key_for(self)

    def _count(self, logits: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
        """Count a training pass's choices. It must go on with the weights that come back."""
        if not (self.training and torch.is_grad_enabled()):
            return weights
        # Loaders and sharding move parameters and buffers without calling `to`.
        self._move_counts()
        return count_once(logits, weights, indices, self.expert_counts, self._counts_key)

    def _counts_device(self) -> torch.device:
        """That of the one buffer. The weight may be offloaded."""
        table = getattr(self, "tid2eid", None)
        buffer = self.e_score_correction_bias if table is None else table
        return (self.weight if buffer is None else buffer).device

    def _move_counts(self) -> None:
        counts, device = self.expert_counts, self._counts_device()
        if counts.device != device:
            self.expert_counts = torch.zeros_like(counts, device=device) if counts.is_meta else counts.to(device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # This is how `fully_shard` puts its shard in place. Later, the weight may be the gathered one.
        if name == "weight" and self._mesh is None and is_distributed(value):
            self._mesh = value.device_mesh
            self._share_table()

    def _share_table(self) -> None:
        """Ranks that fill shards are often seeded apart."""
        table = getattr(self, "tid2eid", None)
        if self._mesh is not None and table is not None and not table.is_meta:
            share_first(table, self._mesh)

    def train(self, mode: bool = True) -> Self:
        # Forward would move them too, but may not inside a compiled checkpoint.
        self._move_counts()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._move_counts()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._move_counts()
        # After a rollback, the abandoned step's load must not move the restored bias.
        self.expert_counts.data.zero_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._counts_key = key_for(self)
        # Routers pickled by the first release have no counts.
        if "expert_counts" not in state:
            self._start_counting()
