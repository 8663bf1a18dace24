"""The ranks that hold the same parameter and gradient, and so can divide its matrices among them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nnkit._shards import is_distributed, split_dims
from nnkit.modules._wrappers import replicating_wrappers


class Replicas:
    """For plain tensors they are the given group, or else those of the DistributedDataParallel around each."""

    def __init__(self, group: Any) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group: expected a ProcessGroup or None, got {type(group).__name__}")
        self.group = group
        self._found: dict[int, Any] = {}
        self._asked: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (self.group,)

    def find(self, params: list[Tensor]) -> None:
        """Look for wrappers. The ranks of a new one compare their parameters, which waits for the device."""
        wrappers = replicating_wrappers() if params and self.group is None else []
        if (asked := [len(params), *map(id, wrappers)]) == self._asked:
            return
        self._asked, self._found, own = asked, {}, set(map(id, params))
        for wrapper in wrappers:
            named = wrapper.module.named_parameters()
            synced = [p for name, p in named if name not in wrapper.parameters_to_ignore and not is_distributed(p)]
            if any(held := [id(param) in own for param in synced]):
                # ZeroRedundancyOptimizer, for one, gives each rank other parameters.
                holders, group = torch.tensor(held, dtype=torch.int32, device=synced[0].device), wrapper.process_group
                dist.all_reduce(holders, group=group)
                counted = zip(synced, holders.tolist(), strict=True)
                self._found |= {id(param): group for param, count in counted if count == group.size()}

    def of(self, param: Any) -> tuple[Any, ...]:
        if is_distributed(param):
            mesh, dims = param.device_mesh, split_dims(param)
            # An offloaded shard lies where the mesh's backend cannot read it.
            copied = [dim for dim in range(mesh.ndim) if dim not in dims and param.device.type == mesh.device_type]
            groups = [mesh.get_group(dim) for dim in copied]
        else:
            groups = [self._found.get(id(param), self.group)]
        return tuple(group for group in groups if group is not None and group.size() > 1)


def shared_out(function: Callable[[Tensor], None], groups: tuple[Any, ...], batch: Tensor) -> None:
    """Apply an in-place function to a batch that all ranks of `groups` hold. Each does a part, and sends it."""
    if not groups:
        return function(batch)
    group, parts = groups[0], batch.tensor_split(groups[0].size())
    if len(own := parts[group.rank()]):
        shared_out(function, groups[1:], own)
    # Gathering would pad the batch to a multiple of the ranks.
    for source, part in enumerate(parts):
        if len(part):
            dist.broadcast(part, group=group, group_src=source)
