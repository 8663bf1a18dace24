"""torch.distributed.checkpoint, between world sizes."""

import copy
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import nnkit
from nnkit.optim import _table_steps
from tests.distributed.common import Model, assert_close, hybrid_for, mesh, optimizers_for, train, whole_state
from tests.distributed.launch import cases


def build(seed, alone, sparse=True, hybrid=False):
    torch.manual_seed(seed)
    model = Model(sparse=sparse, small=True).double()
    if not alone:
        nnkit.distributed.shard(model, expert_parallel=True)
    return model, [hybrid_for(model)] if hybrid else optimizers_for(model)


def state_of(run, **options):
    return dict(zip(("model", "optimizers"), get_state_dict(*run, options=StateDictOptions(**options)), strict=True))


def restore(run, state, **options):
    saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizers"]}
    set_state_dict(*run, **saved, options=StateDictOptions(**options))


@cases(
    *("dense_to_one", "sparse_to_one", "dense_from_one", "sparse_from_one", "sparse_to_the_same"),
    *("hybrid_sparse_to_one", "hybrid_dense_from_one", "hybrid_sparse_to_the_same", "hybrid_flat_to_the_same"),
)
def scenario_training_continues_from_a_checkpoint(folder, case):
    was_alone, is_alone, sparse = "from_one" in case, "to_one" in case, "sparse" in case
    # A dense table's state also suits a sparse one.
    hybrid, options = "hybrid" in case, {"flatten_optimizer_state_dict": "flat" in case}
    unbroken, resumed = build(0, was_alone, sparse, hybrid), build(1, is_alone, sparse or was_alone, hybrid)
    train(*unbroken, range(3), alone=was_alone)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if not was_alone or dist.get_rank() == 0:
            dcp.save(state_of(unbroken, **options), checkpoint_id=folder / "saved", no_dist=was_alone)
        dist.barrier()
        state = state_of(resumed, **options)
        dcp.load(state, checkpoint_id=folder / "saved", no_dist=is_alone)
    restore(resumed, state, **options)
    tolerance = 0 if "same" in case else 1e-10
    # Each of Muon's steps magnifies the rounding errors of the one before.
    steps = range(3, 4 if hybrid and tolerance else 5)
    expected = train(*unbroken, steps, alone=was_alone)
    assert_close(train(*resumed, steps, alone=is_alone), expected, tolerance)
    assert_close(whole_state(resumed[0]), whole_state(unbroken[0]), tolerance)
    groups = [
        [group | {"params": None} for each in run[1] for group in each.param_groups] for run in (resumed, unbroken)
    ]
    assert groups[0] == groups[1]


def scenario_a_checkpoint_loads_into_fewer_shards(folder):
    unbroken, model = build(0, alone=False, hybrid=True), build(1, alone=True)[0]
    resumed = nnkit.distributed.shard(model, mesh(replicas=2), expert_parallel=True), [hybrid_for(model)]
    train(*unbroken, range(2))
    dcp.save(state_of(unbroken), checkpoint_id=folder / "saved")
    dcp.load(state := state_of(resumed), checkpoint_id=folder / "saved")
    restore(resumed, state)
    assert_close(train(*resumed, [2]), train(*unbroken, [2]), 1e-10)
    assert_close(whole_state(resumed[0]), whole_state(unbroken[0]), 1e-10)


def scenario_a_template_needs_no_scratch_and_is_filled_in_place(folder):
    run = build(0, alone=False)
    before, optimizer = copy.deepcopy(whole_state(run[0])), run[1][0]
    with mock.patch.object(_table_steps, "dense_update", wraps=_table_steps.dense_update) as update:
        state = state_of(run)
    assert [len(call.args[1]) for call in update.call_args_list] == [0, 0, 0]
    assert_close(whole_state(run[0]), before, 0)
    buffers = [each["momentum_buffer"] for each in optimizer.state.values()]
    restore(run, state)
    assert all(each["momentum_buffer"] is own for each, own in zip(optimizer.state.values(), buffers, strict=True))


@cases("sinkhorn", "hybrid")
def scenario_a_full_state_dict_loads_into_shards(folder, case):
    unbroken, resumed = (build(seed, alone=seed == 0, hybrid=case == "hybrid") for seed in range(2))
    train(*unbroken, range(3), alone=True)
    restore(resumed, copy.deepcopy(state_of(unbroken)), full_state_dict=True)
    assert_close(train(*resumed, [3]), train(*unbroken, [3], alone=True))
    assert_close(whole_state(resumed[0]), unbroken[0].state_dict())


@cases("sinkhorn", "hybrid")
def scenario_shards_gather_into_a_full_state_dict(folder, case):
    unbroken, resumed = (build(seed, alone=False, hybrid=case == "hybrid") for seed in range(2))
    train(*unbroken, range(3))
    state = state_of(unbroken, full_state_dict=True, cpu_offload=True)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(resumed[0], copy.deepcopy(state["model"]), options=options)
    set_optimizer_state_dict(*resumed, copy.deepcopy(state["optimizers"]), options=options)
    assert_close(train(*resumed, [3]), train(*unbroken, [3]), 0)
    assert_close(whole_state(resumed[0]), whole_state(unbroken[0]), 0)
