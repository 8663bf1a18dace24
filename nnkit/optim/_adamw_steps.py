"""AdamW's part in a step, which is torch's fused one.

That would round away a 16-bit parameter's small updates, and needs tensors that lie alike. For any other parameter
it steps on zeros in float32, which gives the update, and Muon's last pass applies that.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit._shards import is_distributed, local_part, shard_number
from nnkit._torch import foreach_copy_, foreach_div_
from nnkit.functional.sinkhorn.update import check_rate, rate_on
from nnkit.ops.muon.update import descend_rows, pass_scratch, select_descent
from nnkit.optim._replicas import Replicas
from nnkit.optim._steps import MOMENTS, Entry, Rates, Steps, check_rounding, dense

# The values whose float32 copies are held at once, unless one parameter has more.
_MOST_COPIED = 2**26


class _Part:
    """This rank's part of a parameter."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.weight, self.grad = entry, local_part(entry.param), dense(entry.gradient())
        weight, self.dtype = self.weight, compute_dtype(self.weight)
        self.state = entry.working_state()
        # The parameter may have been cast since they were made.
        for name in MOMENTS:
            if self.state[name].dtype != self.dtype:
                self.state[name] = self.state[name].to(self.dtype)
        self.moments = [local_part(self.state[name]) for name in MOMENTS]
        self.is_direct = all(each.dtype == self.dtype and each.is_contiguous() for each in (weight, self.grad))
        if not self.is_direct:
            check.writable("weight", weight)
            self.width = max(weight.shape[-1:].numel(), 1)
            self.seed = entry.rounding_seed(self.state["step"], shard_number(entry.param))
            self.backend = select_descent(weight)


class AdamWSteps(Steps):
    def __init__(self, entries: list[Entry], replicas: Replicas) -> None:
        super().__init__(entries, replicas)
        alike: dict[Any, list[_Part]] = {}
        for part in map(_Part, entries):
            self.gradients[part.entry.param], self.states[part.entry.param] = part.grad, part.state
            alike.setdefault((id(part.entry.group), part.weight.device, part.dtype, part.is_direct), []).append(part)
        self.batches = [batch for parts in alike.values() for batch in _batches(parts)]
        self.scratch = [(batch[0].weight.device, _scratch(batch)) for batch in self.batches]

    @staticmethod
    def check_settings(group: dict[str, Any]) -> None:
        check_rate(group["lr"])
        check.sequence("betas", group["betas"], (2,))
        for beta in group["betas"]:
            check.number("betas", beta, high=1.0, open_high=True)
        check.number("eps", group["eps"], open_low=True)
        check.number("weight_decay", group["weight_decay"])
        check_rounding(group)

    @staticmethod
    def check_parameter(name: str, param: Any, group: dict[str, Any]) -> None:
        check.tensor(name, param, (...,))
        if is_distributed(param) and any(each.is_partial() for each in param.placements):
            raise ValueError(f"{name}: expected a DTensor that is split or replicated, got {param.placements}")

    def apply(self, finite: Tensor, factor: Tensor | None) -> None:
        rates = Rates(finite)
        for batch in self.batches:
            entry, device = batch[0].entry, batch[0].weight.device
            flags = (finite.to(device), None if factor is None else factor.to(device))
            if batch[0].is_direct:
                weights, grads = [part.weight for part in batch], [part.grad for part in batch]
                rate = rate_on(device, entry.rate, torch.float32) if isinstance(entry.rate, Tensor) else entry.rate
                _adamw(batch, weights, grads, rate, entry.group["weight_decay"], *flags)
            else:
                _step_through_copies(batch, rates, *flags)


def _step_through_copies(batch: list[_Part], rates: Rates, finite: Tensor, factor: Tensor | None) -> None:
    # Multiples of 8 keep each one aligned.
    sizes = [part.weight.numel() + -part.weight.numel() % 8 for part in batch]
    updates, grads = (
        [own[: part.weight.numel()].view(part.weight.shape) for part, own in zip(batch, each.split(sizes), strict=True)]
        for each in batch[0].moments[0].new_zeros(2, sum(sizes))
    )
    foreach_copy_(grads, [part.grad for part in batch])
    _adamw(batch, updates, grads, 1.0, 0.0, finite, factor)
    for part, update in zip(batch, updates, strict=True):
        weight = part.weight.contiguous()
        rule = (rates.of(part.entry, weight), -1.0, float(part.entry.group["weight_decay"]), part.seed, 0)
        descend_rows(part.backend, update.view(-1, part.width), weight.view(-1, part.width), *rule)
        if weight is not part.weight:
            part.weight.copy_(weight)


def _adamw(
    batch: list[_Part],
    weights: list[Tensor],
    grads: list[Tensor],
    rate: float | Tensor,
    weight_decay: float,
    finite: Tensor,
    factor: Tensor | None,
) -> None:
    group, divisor = batch[0].entry.group, None if factor is None else factor.float().reciprocal()
    options: dict[str, Any] = {"fused": True, "grad_scale": divisor, "found_inf": (~finite).float()}
    # Elsewhere there is no fused step that the device can skip.
    if finite.device.type not in ("cpu", "cuda"):
        if finite.is_meta or not finite:
            return
        options, rate = {"foreach": False}, float(rate)
        if divisor is not None:
            foreach_div_(grads, divisor)
    first, second = ([part.moments[at] for part in batch] for at in range(2))
    options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"], "lr": rate}
    options |= {"weight_decay": weight_decay, "amsgrad": False, "maximize": False}
    adamw(weights, grads, first, second, [], [part.state["step"] for part in batch], **options)


def _batches(parts: list[_Part]) -> Iterator[list[_Part]]:
    batch, copied = list[_Part](), 0
    for part in parts:
        size = 0 if part.is_direct else part.weight.numel()
        if batch and copied + size > _MOST_COPIED:
            yield batch
            batch, copied = [], 0
        batch.append(part)
        copied += size
    yield batch


def _scratch(batch: list[_Part]) -> int:
    if batch[0].is_direct:
        return 0
    device, dtype, sizes = batch[0].weight.device, batch[0].dtype, [part.weight.numel() + 8 for part in batch]
    passes = (pass_scratch(p.backend, device, dtype, p.width, p.weight.numel() // p.width) for p in batch)
    return (2 * sum(sizes) + max(sizes)) * dtype.itemsize + max(passes)
