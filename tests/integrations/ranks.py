"""Two CPU ranks, which train under Trainer and accelerate and compare the result with one process's."""

import datetime
import os
import sys
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import nnkit
from nnkit import HybridOptimizer
from tests.harness import assert_same_bits
from tests.integrations import patched_ranks
from tests.integrations.test_accelerate import accelerated_loop, prepared
from tests.integrations.test_trainer import USUAL, Pretrained, logged, new_trainer, run
from tests.integrations.training import LR, batches, new_model, plain_loop, trained


def whole(state):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in state.items()}


def assert_close(found, expected):
    torch.testing.assert_close(list(whole(found).values()), list(expected.values()), rtol=0, atol=1e-8)


def start(sharded):
    """accelerate shards only on accelerators, so its state is told that these CPUs are some."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    state = accelerate.PartialState(cpu=True)
    state.device = torch.device("cpu")
    if sharded:
        state.distributed_type = accelerate.DistributedType.MULTI_GPU


def with_trainer(folder, alone, sharded, state_dict_type="FULL_STATE_DICT", by_nnkit=False):
    def build():
        return new_model(kind=Pretrained, sparse=by_nnkit or not sharded).double()

    def trainer():
        start(sharded)
        config = {"version": 2, "transformer_layer_cls_to_wrap": "MoE", "state_dict_type": state_dict_type}
        own = {"save_strategy": "steps", "save_steps": 2, "accelerator_config": {"use_configured_state": True}}
        own |= {"fsdp": True, "fsdp_config": config} if sharded else {}
        model = nnkit.distributed.shard(build()) if by_nnkit else build()
        return new_trainer(model, folder, per_device_train_batch_size=1, **own)

    plain, first = build(), trainer()
    optimizer = HybridOptimizer(plain, LR, **USUAL, group=alone)
    loads = (optimizer.expert_load["layer.moe.gate"] for _ in plain_loop(plain, optimizer))
    expected = [[float(optimizer.grad_norm), float(load.max_violation)] for load in loads]
    assert_close(state := whole(run(first)), plain.state_dict())
    assert isinstance(first.model.layer.mix.weight, DTensor) == sharded
    torch.testing.assert_close(logged(first, "grad_norm", "expert_max_violation"), expected)
    dist.barrier()
    assert_same_bits(whole(run(trainer(), resume_from_checkpoint=str(folder / "checkpoint-2"))), state)


def with_patched_trainer(folder, alone, sharded):
    """With checkpointing, under which DDP waits for every parameter's gradient."""
    start(sharded)
    model, plain, rows = patched_ranks.build(), patched_ranks.build(), patched_ranks.batches(2)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    own = {"accelerator_config": {"use_configured_state": True}, "lr_scheduler_type": "constant", "adam_epsilon": 1e-4}
    own |= {"fsdp": True, "fsdp_config": {"version": 2}} if sharded else {}
    data = [{"input_ids": ids, "labels": ids} for ids in rows.flatten(0, 1)]
    trainer = new_trainer(model, folder, data=data, per_device_train_batch_size=1, max_steps=2, **own)
    optimizer = HybridOptimizer(plain, LR, **USUAL | {"adamw_eps": 1e-4}, group=alone)
    loads = patched_ranks.train(plain, optimizer, rows)
    patched_ranks.assert_close(run(trainer), plain.state_dict())
    patched_ranks.assert_close([load.counts for load in trainer._expert_load.values()], loads[-1])
    trainer.save_model(folder / "final")
    dist.barrier()
    loaded = type(plain).from_pretrained(folder / "final", dtype=plain.dtype)
    patched_ranks.assert_close(
        {name: each.to(plain.dtype) for name, each in loaded.named_parameters()}, dict(plain.named_parameters())
    )


def with_mixed_precision(folder):
    start(sharded=True)
    model, dtypes = nnkit.distributed.shard(new_model(kind=Pretrained)), set()
    model.layer.mix.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    own = {"fsdp": True, "accelerator_config": {"use_configured_state": True}}
    new_trainer(model, folder, bf16=True, max_steps=1, **own).train()
    assert dtypes == {torch.bfloat16}


def with_accelerate(folder, alone, sharded):
    for resumes, data in enumerate(batches().chunk(2, 1)[dist.get_rank()].chunk(2)):
        start(sharded)
        settings = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["MoE"]}
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, **settings) if sharded else None
        # With split batches, the schedule takes one step for all ranks.
        loading = accelerate.DataLoaderConfiguration(split_batches=True)
        accelerator = accelerate.Accelerator(
            gradient_accumulation_steps=2, fsdp_plugin=plugin, dataloader_config=loading
        )
        model, *others = prepared(accelerator, new_model(sparse=not sharded).double())
        if resumes:
            accelerator.load_state(folder, {"weights_only": True})
        accelerated_loop(accelerator, model, *others, data)
        accelerator.save_state(folder)
        dist.barrier()
    plain = new_model(sparse=not sharded).double()
    assert isinstance(next(model.parameters()), DTensor) == sharded
    assert_close(model.state_dict(), trained(plain, HybridOptimizer(plain, LR, group=alone)))


def serve(rank, work):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{work}/store", datetime.timedelta(seconds=90), 2, rank)
    alone, _ = dist.new_subgroups(1)
    patched_ranks.with_shard(work / "patched", alone)
    patched_ranks.from_the_meta_device()
    patched_ranks.in_bfloat16()
    patched_ranks.with_plain_layers()
    patched_ranks.patched_inside_ddp()
    # Once it has had a plugin, accelerate shards for the rest of the process.
    for sharded in (False, True):
        with_trainer(work / f"trainer-{sharded}", alone, sharded)
        with_patched_trainer(work / f"patched-{sharded}", alone, sharded)
        with_accelerate(work / f"accelerate-{sharded}", alone, sharded)
    with_trainer(work / "shards", alone, True, "SHARDED_STATE_DICT", by_nnkit=True)
    with_mixed_precision(work / "mixed")
    dist.destroy_process_group()


if __name__ == "__main__":
    # Imports take most of the time, and forked ranks share them.
    _ = nnkit.integrations.transformers.Trainer, nnkit.distributed.shard, patched_ranks.build()
    torch.multiprocessing.start_processes(serve, (Path(sys.argv[1]),), 2, start_method="fork")
