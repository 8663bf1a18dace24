"""The benchmark of a patched model runs, and its timeline credits the right parts."""

import importlib
import json
import time

import pytest
import torch
from torch import nn

from benchmarks.parts import Timeline


def test_both_models_start_alike_and_running_out_of_memory_is_recorded(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    patched = importlib.import_module("benchmarks.patched")
    step, sizes = patched._step, patched._sizes

    def step_within_memory(model, optimizer, ids, **settings):
        if len(ids) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(model, optimizer, ids, **settings)

    monkeypatch.setattr(patched, "_step", step_within_memory)
    monkeypatch.setattr(patched, "_sizes", lambda options: sizes(options) | {"vocab_size": 64, "hidden_size": 32})
    flags = "--device cpu --shrink 32 --layers 2 --experts 2 --steps 1 --checkpointing --shapes 2x8 1x8"
    patched.main([*flags.split(), "--out", str(tmp_path / "run.json")])
    shapes = json.loads((tmp_path / "run.json").read_text())["shapes"]
    assert shapes["2x8"]["patched"]["out_of_memory"] and "speed_up" not in shapes["2x8"]
    ours, theirs = shapes["1x8"]["patched"], shapes["1x8"]["unpatched"]
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=0.01)
    assert ours["parts_ms"].keys() == theirs["parts_ms"].keys() >= {"mHC", "attention", "experts", "router", "head"}


def test_a_timeline_follows_forward_and_backward(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    class Slow(nn.Module):
        def __init__(self, seconds, inner):
            super().__init__()
            self.seconds, self.inner = seconds, inner

        def forward(self, x):
            spend(self.seconds)
            y = self.inner(x).exp()
            y.grad_fn.register_hook(lambda *_: spend(2 * self.seconds))
            return y

    model, timeline = Slow(1, Slow(10, nn.Linear(1, 1))), Timeline(torch.device("cpu"))
    timeline.mark("rest")
    with timeline.following({model: "outer", model.inner: "inner"}):
        loss = model(torch.ones(1)).sum()
        timeline.follow_backward(loss)
        loss.backward()
    assert timeline.milliseconds() == {"rest": 0, "outer": 3000, "inner": 30000}
