"""Ranks together train as one process does."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import nnkit
from tests.distributed.common import (
    Model,
    assert_close,
    assert_same_on_all_ranks,
    batch,
    collectives,
    mesh,
    optimizers_for,
    own_share,
    train,
    whole_gradient,
    whole_state,
)
from tests.distributed.launch import cases


def assert_trains_alike(model, distribute, steps=range(3), tolerance=1e-9, micro_batches=1):
    reference = copy.deepcopy(model)
    with nnkit.use_backend("eager"):
        expected = train(reference, optimizers_for(reference), steps, alone=True, micro_batches=micro_batches)
    wrapped = distribute(model)
    history = train(wrapped, optimizers_for(wrapped), steps, micro_batches=micro_batches)
    assert_close(history, expected, tolerance)
    assert_close(whole_state(model), reference.state_dict(), tolerance)


def everything(model, **settings):
    return nnkit.distributed.shard(model, expert_parallel=True, **settings)


@cases("dense", "sparse")
def scenario_ddp_matches_one_process(folder, case):
    assert_trains_alike(Model(sparse=case == "sparse").double(), nn.parallel.DistributedDataParallel)


def scenario_fsdp_matches_one_process(folder):
    assert_trains_alike(Model(tied=True).double(), lambda model: nnkit.distributed.shard(model, shard_tables=False))


@cases("dense", "sparse")
def scenario_sharded_experts_and_tables_match_one_process(folder, case):
    assert_trains_alike(Model(sparse=case == "sparse").double(), everything, micro_batches=1 + (case == "sparse"))


@cases("dense", "sparse")
def scenario_replicas_match_one_process(folder, case):
    model = Model(sparse=case == "sparse", small=True).double()
    assert_trains_alike(model, lambda model: everything(model, mesh=mesh(replicas=2)), steps=range(2))


@cases("sublayers", "reentrant", "layers")
def scenario_checkpointed_activations_match_one_process(folder, case):
    def distribute(model):
        kind = CheckpointImpl.REENTRANT if case == "reentrant" else CheckpointImpl.NO_REENTRANT
        layers = model.stack.layers
        if case == "layers":
            layers[0], layers[1] = map(checkpoint_wrapper, layers)
        else:
            layers[1].sublayer = checkpoint_wrapper(layers[1].sublayer, kind)
        return everything(model)

    assert_trains_alike(Model(sparse=True, small=True).double(), distribute, steps=range(2))


def scenario_the_triton_kernels_match_one_process(folder):
    with nnkit.use_backend("triton"):
        assert_trains_alike(Model(sparse=True, small=True), everything, steps=[1], tolerance=1e-4)


def scenario_gradients_are_the_mean_and_repeat_bit_for_bit(folder):
    model, tokens, found = Model(sparse=True, small=True), batch(0), []
    reference = copy.deepcopy(model)
    (reference(tokens).square().sum() / dist.get_world_size()).backward()
    everything(model)
    for _ in range(2):
        model.zero_grad()
        model(own_share(tokens, 0)).square().sum().backward()
        found.append([whole_gradient(param) for param in model.parameters()])
    assert_close(found[0], [whole_gradient(param) for param in reference.parameters()], 1e-4)
    assert_close(found[1], found[0], 0)


@cases(True, False)
def scenario_ddp_sends_an_fp8_table_and_a_hash_table_once(folder, case):
    torch.manual_seed(dist.get_rank())
    layer = nnkit.Engram(8, 5, max_ngram=2, heads=1, row_width=32, streams=1, fp8=True)
    layer.unused = nnkit.Router(8, 9, 2, hash_vocab_size=20).requires_grad_(False)
    wrapped = nn.parallel.DistributedDataParallel(layer, broadcast_buffers=case)
    for buffer in layer.buffers():
        assert_same_on_all_ranks(buffer)
    with collectives() as seen:
        out = wrapped(torch.randn(3, 1, 8), torch.randint(5, (3, 1)))
    out.sum().backward()
    assert layer.wkv.weight.grad.any() and not seen


@cases("shard", "shard_from_meta", "fully_shard", "fully_shard_from_meta")
def scenario_ranks_that_are_seeded_apart_get_the_same_hash_table(folder, case):
    torch.manual_seed(dist.get_rank())
    router = nnkit.Router(8, 9, 2, hash_vocab_size=20, device="meta" if "meta" in case else "cpu")
    (fully_shard if "fully" in case else nnkit.distributed.shard)(
        router, mesh=mesh(replicas=2 if case == "shard" else None)
    )
    if "meta" in case:
        router.to_empty(device="cpu").reset_parameters()
    assert_same_on_all_ranks(router.tid2eid)


@cases("gathered", "group", "mesh", "by_hand", "ddp", "inside_ddp", "copied_ddp", "fully_shard", "fsdp1")
def scenario_loads_are_summed_once(folder, case):
    model, x = nn.Sequential(nnkit.MoE(8, 8, 3, 1), nnkit.MoE(8, 8, 5, 2)), torch.randn(9, 8)
    reference = copy.deepcopy(model)
    reference(x.repeat(2, 1)).sum().backward()
    expected = [load.counts for load in nnkit.balance_experts(reference).values()]
    outer = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if "ddp" in case else model
    if case == "fsdp1":
        outer = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if case == "copied_ddp":
        outer = copy.deepcopy(outer)
        model = outer.module
    if case in ("fully_shard", "gathered"):
        (nnkit.distributed.shard if case == "gathered" else fully_shard)(model, mesh=mesh())
    for step in range(2):
        outer(own_share(x, step)).sum().backward()
    if case in ("gathered", "fully_shard"):
        with torch.no_grad():
            model(x)
    for layer in model if "by_hand" in case else ():
        dist.all_reduce(layer.gate.expert_counts)
    with collectives() as seen, warnings.catch_warnings(record=True, action="always") as caught:
        loads = nnkit.balance_experts(
            model if case == "inside_ddp" else outer, group={"group": dist.group.WORLD, "mesh": mesh()}.get(case)
        )
    assert [each.filename for each in caught if "alone" in str(each.message)] == [__file__] * (case == "by_hand")
    assert seen == ([] if "by_hand" in case else [("allreduce_", 8 * (3 + 5))])
    assert_close([load.counts for load in loads.values()], expected)
    assert_close(list(model.buffers()), list(reference.buffers()))


def scenario_loads_are_summed_over_the_wrappers_group_alone(folder):
    own, _ = dist.new_subgroups(1)
    model = nn.parallel.DistributedDataParallel(nnkit.Router(8, 3, 1), process_group=own)
    model(torch.randn(5, 8)).weights.sum().backward()
    with pytest.raises(TypeError, match="group: expected a ProcessGroup"):
        nnkit.balance_experts(model, group="world")
    if dist.get_rank() == 0:
        assert nnkit.balance_experts(model.module, 0)[""].counts.sum() == 5
