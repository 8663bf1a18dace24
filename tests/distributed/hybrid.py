"""HybridOptimizer under each way to distribute a model."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import nnkit
from nnkit.optim._skips import Skips
from tests.distributed.common import (
    VOCAB,
    Model,
    assert_close,
    assert_moved_alike,
    assert_same_on_all_ranks,
    batch,
    collectives,
    device_type,
    hybrid_for,
    kernels_on_a_gpu,
    local,
    mesh,
    orthogonalised,
    over_ranks,
    train,
    whole,
    whole_state,
)
from tests.distributed.launch import cases
from tests.distributed.muon import no_host_wait
from tests.distributed.optimizer import spread


def by_hand(model):
    """DTensors without FSDP, which take no forward pass."""
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(spread(param.detach())))
    return model


DISTRIBUTE = {
    "ddp": DistributedDataParallel,
    "by_hand": by_hand,
    "fully_shard": lambda model: fully_shard(model, mesh=mesh()),
    "offloaded": lambda model: fully_shard(model, mesh=mesh(), offload_policy=CPUOffloadPolicy(device_type() != "cpu")),
    "shard": lambda model: nnkit.distributed.shard(model, mesh()),
    "expert_parallel": lambda model: nnkit.distributed.shard(model, mesh(), expert_parallel=True),
    "replicas": lambda model: nnkit.distributed.shard(model, mesh(replicas=2), expert_parallel=True),
}


@cases("ddp", "ddp_afterwards", "fully_shard", "shard", "expert_parallel", "replicas")
def scenario_hybrid_trains_as_one_process(folder, case):
    model = Model(sparse=case != "fully_shard", tied=case == "shard", small=True).double()
    reference = copy.deepcopy(model)
    with orthogonalised() as alone:
        expected = train(reference, [hybrid_for(reference)], range(2), alone=True)
    if case == "ddp_afterwards":
        optimizer, wrapped = hybrid_for(model), DistributedDataParallel(model)
    else:
        optimizer = hybrid_for(wrapped := DISTRIBUTE[case](model))
    with orthogonalised() as sizes:
        history = train(wrapped, [optimizer], range(2))
    assert all(norm > optimizer.max_grad_norm for _, norm, _ in history)
    assert over_ranks(sum(sizes)) == sum(alone) > 0
    assert_close(history, expected)
    assert_close(state := whole_state(model), reference.state_dict())
    assert_same_on_all_ranks(torch.cat([value.flatten().double() for value in state.values()]))
    for param, own in optimizer.state.items():
        assert all(len(local(value)) == len(local(param)) for value in own.values() if value.ndim)


class Small(nn.Module):
    """All three rules, in few shapes. A square matrix would have singular values as small as its rounding errors."""

    def __init__(self, width=64, inner=32):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCAB, inner), nn.RMSNorm(width)
        self.mix, self.moe = nn.Linear(inner, width), nnkit.MoE(width, inner, 3, 2)
        self.lm_head = nn.Linear(width, VOCAB, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.moe(self.norm(self.mix(self.embed(tokens)))))


def laid_out_as(values, param):
    return (spread(values) if isinstance(param, DTensor) else values.clone()).to(param.device)


@cases("ddp", "fully_shard", "expert_parallel", "offloaded")
def scenario_a_step_on_real_gradients_matches(folder, case):
    """One process gets the ranks' gradients, as 16-bit products would magnify any difference between them."""
    model, is_offloaded = Small().to(device_type()), case == "offloaded"
    reference = copy.deepcopy(model).to("cpu" if is_offloaded else device_type())
    starts, wrapped = copy.deepcopy(list(reference.parameters())), DISTRIBUTE[case](model)
    optimizer, alone = hybrid_for(wrapped), hybrid_for(reference, group=dist.new_subgroups(1, backend="gloo")[0])
    for step in range(2):
        # The layers' own kernels have other tests, and take long to compile.
        with nnkit.use_backend("eager"):
            wrapped(batch(step + 10 * dist.get_rank()).to(device_type())).logsumexp(-1).mean().backward()
        for param, twin in zip(model.parameters(), reference.parameters(), strict=True):
            # This gives them full rank.
            local(param.grad).add_(local(laid_out_as(0.03 * torch.randn(param.shape), param)))
            twin.grad = whole(param.grad).clone()
        with kernels_on_a_gpu(is_offloaded):
            with orthogonalised() as expected:
                alone.step()
            with orthogonalised() as sizes, no_host_wait() if step and not is_offloaded else contextlib.nullcontext():
                optimizer.step()
        optimizer.zero_grad()
        assert over_ranks(sum(sizes)) == sum(expected) > 0
        assert optimizer.grad_norm > optimizer.max_grad_norm
        assert_close(optimizer.grad_norm, alone.grad_norm, 1e-5)
        assert optimizer.expert_load["moe.gate"].counts.sum() == 2 * batch(0).numel() * dist.get_world_size()
    for param, twin, start in zip(model.parameters(), reference.parameters(), starts, strict=True):
        assert_moved_alike(whole(param), twin, start)
        assert_same_on_all_ranks(whole(param))
        assert all(value.device == param.device for value in optimizer.state[param].values())
    assert model.moe.gate.e_score_correction_bias.any()
    assert_same_on_all_ranks(model.moe.gate.e_score_correction_bias)


class Stepped:
    """A distributed model after one step, with new gradients and loads."""

    def __init__(self, layout):
        self.model = Small().cuda() if device_type() == "cuda" else Small(8, 8)
        self.wrapped = self.model if layout == "group" else DISTRIBUTE[layout](self.model)
        self.optimizer = hybrid_for(self.model, group=None if layout == "ddp" else dist.group.WORLD)
        self.prepare()
        self.step()
        self.prepare()

    def prepare(self):
        for param in self.model.parameters():
            param.grad = laid_out_as(torch.randn(param.shape), param)
        self.model.moe.gate.expert_counts[0] += 5

    def step(self):
        with kernels_on_a_gpu():
            self.optimizer.step()

    def state(self):
        state = [self.model.state_dict(), self.optimizer.state_dict()["state"]]
        return tree_map_only(torch.Tensor, lambda tensor: local(tensor).clone(), state)

    def assert_goes_on(self):
        bias = self.model.moe.gate.e_score_correction_bias
        before = [whole(each).clone() for each in (*self.model.parameters(), bias)]
        self.prepare()
        self.step()
        for each, old in zip((*self.model.parameters(), bias), before, strict=True):
            assert not torch.equal(whole(each), old)
            assert_same_on_all_ranks(whole(each))


@cases("ddp", "group", "by_hand")
def scenario_one_ranks_overflow_is_skipped_by_all(folder, case):
    run = Stepped(case)
    before, is_last = run.state(), dist.get_rank() == dist.get_world_size() - 1
    for skipped, param in enumerate((run.model.mix.weight, run.model.mix.bias, None), 1):
        run.prepare()
        if param is None:
            # As a GradScaler leaves it, whose overflow someone has since clamped away.
            run.optimizer.found_inf = torch.tensor(float(is_last), device=device_type())
        elif is_last:
            local(param.grad)[0] = torch.nan if skipped == 1 else torch.inf
        run.step()
        assert run.optimizer.skipped_steps == skipped and not run.optimizer.grad_norm.isfinite()
        assert_close(run.state(), before, 0)
    del run.optimizer.found_inf
    run.assert_goes_on()


@cases("ddp", "group", "by_hand")
def scenario_one_ranks_fault_raises_on_all(folder, case):
    run = Stepped(case)
    before = run.state()
    faults = [
        (torch.OutOfMemoryError, mock.patch("nnkit.optim._base._reserve_scratch", side_effect=torch.OutOfMemoryError)),
        (FloatingPointError, mock.patch.object(Skips, "report", side_effect=FloatingPointError)),
        (ValueError, mock.patch.object(run.optimizer, "max_grad_norm", -1.0)),
    ]
    for error, fault in faults:
        with pytest.raises(error), fault if dist.get_rank() == 1 else contextlib.nullcontext():
            run.step()
    if dist.get_rank() == 1:
        run.model.mix.weight.grad = None
    with pytest.raises(ValueError, match=r"grad: expected one on all \d+ ranks or on none"):
        run.step()
    assert_close(run.state(), before, 0)
    assert run.model.moe.gate.expert_counts[0] == 5
    run.assert_goes_on()


@cases("ddp", "by_hand")
def scenario_hybrid_sums_one_vote_one_norm_and_the_loads(folder, case):
    run = Stepped(case)
    with collectives() as seen:
        run.step()
    vote, norms, loads = 4 * (3 + len(list(run.model.parameters()))), 4 * dist.get_world_size(), 8 * 3
    sums = [size for name, size in seen if name == "allreduce_"]
    if case == "ddp":
        assert sums == [vote, norms, loads]
    else:
        # The Sinkhorn update's own, for each of two tables.
        assert sums == [vote, norms, *[4, *[4 * 8] * 5] * 2, loads]


class Branches(nn.Module):
    def __init__(self, own):
        super().__init__()
        self.shared, self.rare, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.own = nn.ModuleList(nn.Linear(4, 4) for _ in range(own))

    def forward(self, x, own, rank):
        x = self.own[own](self.shared(x))
        return self.rare(x) if rank == 0 else x


def scenario_ddp_may_ignore_or_not_use_parameters(folder):
    """Each rank has a layer of its own, which counts in the norm that all clip by."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    reference = Branches(ranks).double()
    model = copy.deepcopy(reference)
    model.own = nn.ModuleList([model.own[rank]])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["own.0.weight", "own.0.bias"])
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer, alone = hybrid_for(wrapped), hybrid_for(reference)
    for _ in range(2):
        x = torch.randn(ranks, 9, 4, dtype=torch.float64)
        (sum(reference(x[each], each, each).square().sum() for each in range(ranks)) / ranks).backward()
        wrapped(x[rank], 0, rank).square().sum().backward()
        for param in model.own.parameters():
            param.grad /= ranks
        alone.step()
        with orthogonalised() as sizes:
            optimizer.step()
        assert over_ranks(sum(sizes)) == 2 + ranks and optimizer.grad_norm > optimizer.max_grad_norm
        assert_close(optimizer.grad_norm, alone.grad_norm)
        optimizer.zero_grad()
        alone.zero_grad()
    reference.own = nn.ModuleList([reference.own[rank]])
    assert_close(model.state_dict(), reference.state_dict())
    assert model.unused.weight not in optimizer.state
    for param in model.shared.parameters():
        assert_same_on_all_ranks(param)


def scenario_replicas_of_a_host_table_step_together(folder):
    tables, ids = [], torch.arange(9, device=device_type())
    for storage in ("host", "device"):
        torch.manual_seed(0)
        layer = nnkit.Engram(4, 20, heads=1, row_width=6, sparse=True, storage=storage).to(ids.device)
        overrides = {"embed": {"steps": 3}}
        optimizer = nnkit.HybridOptimizer(layer, 0.1, overrides=overrides, group=dist.group.WORLD)
        for step, scale in enumerate((1.0, torch.inf if dist.get_rank() == 0 else 1.0, 1.0)):
            with nnkit.use_backend("triton"):
                (layer.embed(ids + 5 * step).sin().sum() * scale).backward()
                optimizer.step()
            optimizer.zero_grad()
        assert optimizer.skipped_steps == 1
        tables.append(layer.embed.weight.detach().to(ids.device))
    assert_close(*tables, 0)
    assert_same_on_all_ranks(tables[0])
