"""The ranks that hold the same parameter and gradient, and so can divide its matrices among them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nnkit._shards import is_distributed, readable, split_dims, sum_in
from nnkit._torch import in_partitioned_step
from nnkit.modules._wrappers import replicating_wrappers
from nnkit.optim._teams import Team


class Replicas:
    """For plain tensors they are the given group, or else those of the DistributedDataParallel around each."""

    def __init__(self, group: Any) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group: expected a ProcessGroup or None, got {type(group).__name__}")
        self.group = group
        self._found: dict[Tensor, Any] = {}
        # By wrapper, because the ranks may free an old one at different times, and must not compare again then.
        self._compared: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()
        self._count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (self.group,)

    def find(self, params: list[Tensor]) -> list[Team]:
        """The ranks of a new wrapper compare their parameters, which waits for the device."""
        plain = [param for param in params if not is_distributed(param)]
        if self.group is None:
            teams = self._wrapped(plain)
        else:
            teams = [Team([self.group], plain, {})] if plain and self.group.size() > 1 else []
        self._found = {param: team.groups[0] for team in teams for param in team.members}
        return teams

    def of(self, param: Any) -> tuple[Any, ...]:
        if not is_distributed(param):
            return (self._found[param],) if param in self._found else ()
        mesh, dims = param.device_mesh, split_dims(param)
        return tuple(mesh.get_group(dim) for dim in range(mesh.ndim) if dim not in dims and mesh.size(dim) > 1)

    def _wrapped(self, params: list[Tensor]) -> list[Team]:
        if len(params) != self._count:
            self._count = len(params)
            self._compared.clear()
        teams, left = [], set(params)
        # A model that was wrapped anew trains through the newest wrapper.
        for wrapper in reversed(replicating_wrappers()):
            if wrapper not in self._compared:
                self._compared[wrapper] = _compare(wrapper, left)
            if not left.isdisjoint((team := self._compared[wrapper]).members):
                left.difference_update(team.members, team.parts)
                teams.append(team)
        return teams


def _compare(wrapper: Any, params: set[Tensor]) -> Team:
    """The members are those of `params` that the wrapper keeps alike, and that every rank's optimizer has."""
    group, named = wrapper.process_group, dict(wrapper.module.named_parameters())
    synced = [param for name, param in named.items() if name not in wrapper.parameters_to_ignore]
    # ZeroRedundancyOptimizer gives each parameter to one rank. A rank that got none would not come here.
    if params.isdisjoint(synced) or in_partitioned_step():
        return Team([group], [], {})
    held = torch.tensor([param in params for param in synced], dtype=torch.int32, device=synced[0].device)
    holders = sum_in(held, [group]).tolist()
    members = [param for param, count in zip(synced, holders, strict=True) if count == group.size()]
    own = params.difference(members)
    return Team([group], members, {param: True for param in named.values() if param in own})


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
            dist.broadcast(sent := readable(part, group), group=group, group_src=source)
            if sent is not part:
                part.copy_(sent)
