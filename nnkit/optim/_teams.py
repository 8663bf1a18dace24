"""The ranks that step together. They agree on whether to step, and on the gradients' norm."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit._shards import device_types, is_distributed, split_dims, sum_in

# What the other ranks raise for a rank's fault. The last stands for any other.
_ECHOES = {
    torch.OutOfMemoryError: "another rank has no memory for its step",
    FloatingPointError: "another rank has given up, as too many steps in a row had gradients that were not finite",
    ValueError: "grad: expected one that every rank can apply, got a refusal from another rank",
}


class Team(NamedTuple):
    """A mesh's ranks, or a process group's. `groups` has one for each dimension with several ranks."""

    groups: list[Any]
    # The parameters that every rank holds, whole or in part.
    members: list[Any]
    # Those of which ranks hold different values, and whether this rank is the first to hold its values.
    parts: dict[Any, bool]


def mesh_teams(params: list[Any]) -> list[Team]:
    by_mesh: dict[Any, list[Any]] = {}
    for param in filter(is_distributed, params):
        by_mesh.setdefault(param.device_mesh, []).append(param)
    teams = []
    for mesh, members in by_mesh.items():
        later = {dim for dim, place in enumerate(mesh.get_coordinate()) if place}
        groups = [group for group in mesh.get_all_groups() if group.size() > 1]
        teams.append(Team(groups, members, {param: later.issubset(split_dims(param)) for param in members}))
    return teams


@contextlib.contextmanager
def together(teams: list[Team]) -> Iterator[None]:
    """If the block raises on any rank, or only some have a parameter's gradient, all raise."""
    try:
        yield
    except Exception as error:
        _vote(teams, next((kind for kind in _ECHOES if isinstance(error, kind)), ValueError))
        raise
    for size, sums in _vote(teams, None):
        for (kind, message), count in zip(_ECHOES.items(), sums, strict=False):
            if count:
                raise kind(message)
        if uneven := set(sums[len(_ECHOES) :]) - {0, size}:
            raise ValueError(f"grad: expected one on all {size} ranks or on none, got one on {min(uneven)}")


def _vote(teams: list[Team], fault: type[Exception] | None) -> list[tuple[int, list[int]]]:
    """Each team's size and the sums of its ranks' votes."""
    results = []
    for groups, members, _ in teams:
        on_hosts = all("cpu" in device_types(group) for group in groups)
        is_capturing = members[0].device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        # Any other vote waits for the device, which a capture forbids. Replicas do without, as they have the same
        # gradients. If one fails, the others stop at the norm, before anything changes.
        if not groups or not (on_hosts or (is_distributed(members[0]) and not is_capturing)):
            continue
        votes = [kind is fault for kind in _ECHOES] + [param.grad is not None for param in members]
        sums = sum_in(torch.tensor(votes, dtype=torch.int32, device="cpu"), groups)
        results.append((math.prod(group.size() for group in groups), sums.tolist()))
    return results


def joint_norm(
    teams: list[Team], values: dict[Any, Tensor], order: float, norm_of: Callable[[list[Tensor], float], Tensor]
) -> Tensor:
    """The norm of all ranks' `values`, which stand for their parts of the parameters' gradients.

    A team's ranks get the same bits. Only the first copy of a value counts, unless another is not finite.
    """
    teams = [team for team in teams if any(param.grad is not None for param in team.members)]
    values = {param: value for param, value in values.items() if value.numel()}
    parts = {param for team in teams for param in team.parts}
    total = [value for param, value in values.items() if param not in parts]
    for team in teams:
        device = next((param.device for param in team.members if not param.is_cpu), "cpu")
        zero = torch.zeros((), dtype=compute_dtype(*team.members), device=device)
        firsts, copies = [zero], [zero]
        (copies if any(group.rank() for group in team.groups) else firsts).extend(total)
        for param, is_first in team.parts.items():
            if param in values:
                (firsts if is_first else copies).append(values[param])
        norm, spare = (norm_of(each, order).to(zero) for each in (firsts, copies))
        total = [_norm_over(norm.where(spare < math.inf, spare), order, team.groups)]
    return total[0] if teams else norm_of(total, order)


def _norm_over(norm: Tensor, order: float, groups: list[Any]) -> Tensor:
    """The norm of the ranks' norms. Each has a place of its own in a sum, which serves any order and keeps a NaN."""
    for group in groups:
        norms = norm.new_zeros(group.size())
        norms[group.rank()] = norm
        norm = torch.linalg.vector_norm(sum_in(norms, [group]), order)
    return norm
