"""The example's --graph: a whole step as one CUDA graph."""

import copy
import math
import weakref

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import nnkit
from tests.examples import runs as example_runs
from tests.examples.runs import checkpoint, forbidden_syncs, losses, metrics, shrunk, train_tiny

in_a_folder_with_text, shrink = example_runs.in_a_folder_with_text, example_runs.shrink
train, refused = example_runs.train, example_runs.refused


def graphed_trainer(device):
    settings = shrunk(batch_size=2, seq_len=16, dtype="bfloat16").settings
    return train_tiny.Trainer(settings, train_tiny.Corpus(bytes(range(256)), 16, device), device, graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        ("float32", ""),
        ("bfloat16", ""),
        ("bfloat16", "--recompute"),
        ("bfloat16", "--compile"),
        ("bfloat16", "--backend eager"),
        ("float32", "--no-mhc --no-engram --no-moe --no-sinkhorn --no-muon"),
    ],
)
def test_a_graph_changes_no_loss_and_no_weight(train, shrink, monkeypatch, device, dtype, flags):
    shrink(dtype=dtype)
    with nnkit.use_backend("eager" if "eager" in flags else "auto"):
        if reason := train_tiny.graphs.why_not(shrunk(dtype=dtype).settings, device):
            pytest.skip(reason)
    torch.compiler.reset()
    flags = f"{flags} --batch-size 4 --lr 0.01 --device {device}"
    train(f"{flags} --steps 10 --out plain")
    train(f"{flags} --steps 6 --graph --sample-bytes 3 --out graph")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    train(f"{flags} --steps 10 --graph --resume --out graph")
    assert len(replays) == 3
    assert losses("graph") == pytest.approx(losses("plain"), abs=1e-3)
    assert losses("graph")[-1] < losses("graph")[0] - 0.5
    assert [row.get("expert_load") for row in metrics("graph")] == [row.get("expert_load") for row in metrics("plain")]
    torch.testing.assert_close(checkpoint("graph")["model"], checkpoint("plain")["model"], rtol=0, atol=1e-3)


@pytest.mark.gpu
def test_a_step_is_one_launch(device):
    trainer, passes = graphed_trainer(device), []
    trainer.model.register_forward_hook(lambda *_: passes.append("model"))
    trainer.optimizer.register_step_post_hook(lambda *_: passes.append("optimizer"))
    trainer.step()
    trainer.step()
    batch = trainer.corpus.training_batch(2, 0, 3)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler, forbidden_syncs():
        for _ in range(3):
            trainer.replayed(batch)
    assert passes == ["model", "optimizer"] * 2
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {5}
    assert sum(event.name.startswith("cudaGraphLaunch") for event in profiler.events()) == 3


@pytest.mark.gpu
def test_a_replayed_step_that_is_not_finite_is_never_applied(device):
    trainer = graphed_trainer(device)
    for _ in range(3):
        trainer.step()
    trainer.model.norm.weight.data[0] = math.inf
    state = trainer.model.state_dict(), list(trainer.optimizer.state.values())
    before = copy.deepcopy(state)
    with pytest.raises(train_tiny.UserError, match="at step 4"):
        trainer.step()
    torch.testing.assert_close(state, before, rtol=0, atol=0)


@pytest.mark.gpu
def test_another_shape_is_refused(device):
    trainer = graphed_trainer(device)
    trainer.step()
    batch = trainer.corpus.training_batch(2, 0, 2)
    with pytest.raises(ValueError, match=r"expected a batch of shape \(2, 17\), got \(1, 17\)"):
        trainer.replayed(batch[:1])
    assert math.isfinite(trainer.step()["loss"])


@pytest.mark.gpu
def test_no_dead_graph_is_left_to_be_collected_during_a_capture(device):
    trainer = graphed_trainer(device)
    trainer.step()
    trainer.step()
    dead, stream, count = weakref.ref(trainer), torch.cuda.Stream(device), torch.zeros(1, device=device)
    del trainer
    _, (_, survivor) = train_tiny.graphs.capture(stream, lambda: (count.add_(1), dead()))
    assert survivor is None


def test_a_cpu_is_refused(refused):
    refused("--graph", "--graph: expected a CUDA device, got cpu")


def test_torchrun_is_refused(refused, monkeypatch):
    monkeypatch.setattr(train_tiny.Ranks, "launched", True)
    refused("--graph", "--graph: .* start without torchrun")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "cause"), [("--host-tables", "the lookups of --host-tables"), ("--backend eager", ".* eager experts")]
)
def test_what_makes_the_host_wait_is_refused(refused, device, flags, cause):
    refused(f"--graph --device {device} {flags}", f"--graph: {cause}")
