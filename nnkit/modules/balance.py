"""Balancing a model's experts without a loss, and measuring their load."""

import math
import warnings
from collections.abc import Container
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._shards import sum_over
from nnkit._torch import foreach_add_, foreach_copy_, foreach_zero_
from nnkit.functional.moe.balance import bias_direction
from nnkit.modules._balanced import Balanced
from nnkit.modules._wrappers import data_parallel_groups, note_wrapper

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup


class ExpertLoad(NamedTuple):
    """How many tokens each expert got, as int64 counts [..., num_experts].

    The statistics are tensors [...] on the counts' device, so nothing waits for it until one is read.
    """

    counts: Tensor

    @property
    def max_violation(self) -> Tensor:
        """The largest load over the mean load, less 1. It is 0 for an even load, and NaN for none."""
        total = self.counts.sum(-1)
        return (self.counts.amax(-1) * self.counts.shape[-1] - total).float() / total

    @property
    def idle(self) -> Tensor:
        """The number of experts without a token."""
        return (self.counts == 0).sum(-1)

    @property
    def entropy(self) -> Tensor:
        """The load's entropy over log(num_experts): 1 for an even load, 0 if one expert has it all, NaN for none."""
        total, experts = self.counts.sum(-1), self.counts.shape[-1]
        if experts == 1:
            return total.float() / total
        nats = torch.special.entr(self.counts.float() / total.unsqueeze(-1)).sum(-1)
        return nats / math.log(experts)


@torch.no_grad()
def balance_experts(
    model: nn.Module, rate: float = 1e-3, *, group: "ProcessGroup | DeviceMesh | None" = None
) -> dict[str, ExpertLoad]:
    """Move each router's selection bias by rate·sign(mean load - load), and start its counts afresh.

    Call it once per optimizer step, after the last backward. `model` is a Router, holds some, or is a patched
    transformers model. Returns the loads since the last call, by the routers' names in `model.named_modules()`.
    A `rate` of 0 only measures.

    The loads are first summed over `group`, whose ranks must all make this call. By default these are the ranks
    that train a router together, under DistributedDataParallel, FSDP or `nnkit.distributed.shard`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    check.number("rate", rate)
    routers = {}
    for name, module in model.named_modules():
        if isinstance(module, Balanced):
            routers[name] = module
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            # A copy of a wrapper comes to be without a constructor.
            note_wrapper(module, module.module)
    if not routers:
        raise ValueError(
            f"model: expected it to hold a Router, got a {type(model).__name__} without one. "
            "Patch a transformers model first"
        )
    return _balance(routers, rate, group, None, ())


def balance_trained(
    routers: dict[str, Balanced], rate: float, group: Any, finite: Tensor | None
) -> dict[str, ExpertLoad]:
    """`balance_experts`, as part of a step. If the bool scalar `finite` is False, it only measures."""
    # An adapter's checkpoint would not hold the bias of a frozen router.
    return _balance(routers, rate, group, finite, {each for each in routers.values() if not each.weight.requires_grad})


def _balance(
    routers: dict[str, Balanced], rate: float, group: Any, finite: Tensor | None, still: Container[Balanced]
) -> dict[str, ExpertLoad]:
    for ranks, members in _by_ranks(list(routers.values()), group).items():
        _sum_counts(members, ranks)

    # Routers that are alike share their launches.
    alike: dict[tuple[torch.device, int], list[str]] = {}
    for name, router in routers.items():
        alike.setdefault((router.expert_counts.device, router.num_experts), []).append(name)
    loads = {}
    for names in alike.values():
        # Through `data`, as in counting: a compiled pass may have saved the tensor for its backward.
        pending = [routers[name].expert_counts.data for name in names]
        counts = torch.stack(pending)
        foreach_zero_(pending)
        biases, directions, signs = [], [], bias_direction(counts).float()
        if finite is not None:
            signs *= finite.to(signs.device)
        for name, own, direction in zip(names, counts, signs, strict=True):
            loads[name] = ExpertLoad(own)
            bias = getattr(routers[name], "e_score_correction_bias", None)
            if bias is not None and routers[name] not in still:
                if bias.itemsize < 4:
                    # Some loaders and wrappers cast buffers themselves, and a step would round away.
                    bias = routers[name].e_score_correction_bias = bias.float()
                biases.append(bias)
                directions.append(direction.to(bias.device))
        if biases and rate:
            foreach_add_(biases, directions, alpha=float(rate))
    return {name: loads[name] for name in routers}


def _by_ranks(routers: list[Balanced], group: Any) -> dict[Any, list[Balanced]]:
    """The routers whose loads are summed over each tuple of process groups or meshes."""
    if group is not None:
        if not isinstance(group, (torch.distributed.ProcessGroup, torch.distributed.DeviceMesh)):
            raise TypeError(f"group: expected a ProcessGroup, a DeviceMesh or None, got {type(group).__name__}")
        return {(group,): routers}
    found: dict[Any, list[Balanced]] = {}
    for router in routers:
        found.setdefault(data_parallel_groups(router) if router._mesh is None else (router._mesh,), []).append(router)
    dist = torch.distributed
    if found.pop((), None) and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        message = "balance_experts counts this rank's tokens alone, as it knows no wrapper around a router: pass group="
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    return found


def _sum_counts(routers: list[Balanced], ranks: Any) -> None:
    pending = [router.expert_counts.data for router in routers]
    total = torch.cat([counts.to(pending[0].device) for counts in pending])
    for each in ranks:
        if isinstance(each, torch.distributed.ProcessGroup):
            torch.distributed.all_reduce(total, group=each)
        else:
            total = sum_over(total, each)
    foreach_copy_(pending, total.split([len(counts) for counts in pending]))
