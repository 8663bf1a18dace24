"""The example: what it trains, and on which backends."""

import copy
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nnkit
from tests.examples import runs as example_runs
from tests.examples.runs import (
    PRESETS,
    SWITCHES,
    checkpoint,
    forbidden_syncs,
    losses,
    metrics,
    small_trainer,
    train_in_process,
    train_tiny,
)

in_a_folder_with_text, shrink, train = example_runs.in_a_folder_with_text, example_runs.shrink, example_runs.train


def test_a_run_learns_and_leaves_its_outputs(shrink, capsys):
    shrink()
    train_in_process("--steps 30 --batch-size 8 --lr 0.02 --sample-bytes 20 --out run")
    rows = metrics("run")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert [row["step"] for row in rows if "held_out_loss" in row] == [1, *range(4, 30, 4), 30]
    assert rows[-1]["forward_gain"] == pytest.approx(1, abs=1e-3) and 0.999 < rows[-1]["backward_gain"] < 1.5
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.1)
    assert rows[-1]["held_out_loss"] < rows[0]["held_out_loss"] - 1.5
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(set(os.listdir("run")) - {".lock"}) == ["checkpoint.pt", "loss.png", "metrics.jsonl"]
    out, err = capsys.readouterr()
    assert "Backend: eager\n" in out
    assert re.search(r"[\d,]+ tokens/s.*\nPeak memory: [\d.]+ GiB", out)
    assert len(out.partition("prompt):\n")[2]) > 16 + 10
    assert "30/30" in err


# Any four of the switches come in all their combinations.
@pytest.mark.parametrize("on", [on for on in itertools.product([True, False], repeat=5) if sum(on) % 2], ids=str)
def test_each_switch_removes_its_part_and_the_rest_trains(train, on):
    on = dict(zip(SWITCHES, on, strict=True))
    train("--steps 4 --sample-bytes 2 --out run " + " ".join(f"--no-{name}" for name in SWITCHES if not on[name]))
    state = checkpoint("run")
    names = " ".join(state["model"])
    rules = {group["rule"] for group in state["optimizer"]["param_groups"]}
    parts = [".fn" in names, ".wkv." in names, ".experts." in names, "sinkhorn" in rules, "muon" in rules]
    assert parts == list(on.values())

    torch.manual_seed(0)
    for name, initial in train_tiny.Transformer(dataclasses.replace(PRESETS["tiny"].settings, **on)).named_parameters():
        assert not torch.equal(state["model"][name], initial), f"{name} was not trained"


@pytest.mark.parametrize("flags", ["", "--no-sinkhorn", "--no-muon", "--no-sinkhorn --no-muon"])
def test_each_part_has_its_rule_and_engram_five_times_the_rate(train, flags):
    train(f"--steps 1 --lr 0.01 --out run {flags}")
    groups = checkpoint("run")["optimizer"]["param_groups"]
    assert {group["lr"] for group in groups} == {0.005}
    found = {name: (g["rule"], g["lr_factor"], g["weight_decay"]) for g in groups for name in g["param_names"]}
    table, matrix = ("adamw" if rule in flags else rule for rule in ("sinkhorn", "muon"))
    assert found["embed.weight"] == found["lm_head.weight"] == (table, 1, 0)
    assert found["stack.layers.2.embed.weight"] == (table, 5, 0)
    assert found["stack.layers.1.sublayer.1.experts.down_proj"] == (matrix, 1, 0.1)
    assert found["norm.weight"] == ("adamw", 1, 0 if "muon" in flags else 0.1)


def test_recompute_keeps_the_curve(train, monkeypatch):
    settings, mhc_stack = set(), nnkit.ops.mhc_stack
    monkeypatch.setattr(nnkit.ops, "mhc_stack", lambda *a, **k: settings.add(k["recompute"]) or mhc_stack(*a, **k))
    train("--steps 3 --out plain")
    train("--steps 3 --recompute --out recomputed")
    assert settings == {None, 2}
    assert losses("recomputed") == pytest.approx(losses("plain"), abs=1e-4)


def test_host_tables_keep_the_curve(train, device):
    train(f"--steps 5 --device {device.type} --out dense")
    train(f"--steps 5 --device {device.type} --out host --host-tables")
    # On a GPU the two tables start from different generators.
    assert losses("host") == pytest.approx(losses("dense"), abs=1e-4 if device.type == "cpu" else 0.1)
    assert any("row_decay" in state for state in checkpoint("host")["optimizer"]["state"].values())


def test_no_token_sees_a_later_one():
    model = train_tiny.Transformer(PRESETS["tiny"].settings)
    tokens = torch.randint(256, (2, 12))
    changed = tokens.clone()
    changed[:, 8] ^= 1
    logits, other = model(tokens), model(changed)
    torch.testing.assert_close(logits[:, :8], other[:, :8])
    assert (logits[:, 8:] - other[:, 8:]).abs().amax(-1).min() > 1e-4


@pytest.mark.parametrize("flags", ["", "--recompute"])
def test_each_step_logs_its_load_and_moves_the_bias_once(train, capsys, flags):
    train(f"--steps 5 --sample-bytes 2 --out run {flags}")
    rows = metrics("run")
    loads = torch.tensor([row["expert_load"] for row in rows])
    assert loads.dtype == torch.int64 and loads.sum(-1).tolist() == [[2 * 16 * 2] * 2] * 5
    assert [row["max_violation"] for row in rows] == (loads.amax((1, 2)) / 16 - 1).tolist()
    biases = [tensor for name, tensor in checkpoint("run")["model"].items() if name.endswith("correction_bias")]
    torch.testing.assert_close(torch.stack(biases), 1e-2 * (16 - loads).sign().sum(0))
    excess = loads.sum(0).max() / 80 - 1
    assert f"Expert load from step 1 on: the busiest is {excess:.1%} above" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["1-default", "2-host-tables", "2-no-sinkhorn", "3-no-engram"])
def test_a_run_of_an_earlier_format_goes_on_as_it_would_have(train, capsys, name):
    """The commit that losses.json names wrote the checkpoint after step 3, and went on from it to those losses."""
    stored = Path(__file__).with_name("old_runs")
    Path("run").mkdir()
    shutil.copy(stored / f"{name}.pt", "run/checkpoint.pt")
    for steps in (3, 6, 9):
        train(f"--resume --out run --steps {steps}")
    assert losses("run") == pytest.approx(json.loads((stored / "losses.json").read_text())[name]["losses"], abs=1e-5)
    state = checkpoint("run")
    assert (state["format_version"], state["settings"]["muon"]) == (4, False)
    assert {int(each["step"]) for each in state["optimizer"]["state"].values()} == {9}
    # Format 1 differs in this setting of the tables, and recorded no loads.
    rounding = {g["stochastic_rounding"] for g in state["optimizer"]["param_groups"] if g["rule"] == "sinkhorn"}
    assert name != "1-default" or (rounding == {False} and "Expert load from step 4 on" in capsys.readouterr().out)


@pytest.mark.parametrize(("flags", "lr"), [("", 1.2e-3), ("--no-muon", 2e-4), ("--no-muon --lr 0.5", 0.5)])
def test_the_default_rate_suits_the_recipe(flags, lr):
    parsed = train_tiny.command_line.parse(["--preset", "gpu", *flags.split()])
    assert train_tiny.command_line.complete(parsed, None).lr == lr


def test_the_gpu_preset_has_a_billion_parameters():
    settings = PRESETS["gpu"].settings
    with torch.device("meta"):
        model = train_tiny.Transformer(settings)
    assert 0.95e9 < sum(param.numel() for param in model.parameters()) < 1.1e9
    assert (settings.width, settings.dtype, settings.batch_size * settings.seq_len) == (2048, "bfloat16", 8192)


@pytest.mark.parametrize("mhc", [True, False])
def test_bfloat16_holds_from_layer_to_layer(shrink, device, mhc):
    shrink(dtype="bfloat16", mhc=mhc)
    with device:
        model = train_tiny.Transformer(PRESETS["tiny"].settings)
    dtypes = []
    for layer in model.stack.layers:
        layer.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    assert model(torch.randint(256, (2, 8), device=device)).dtype == torch.float32
    assert dtypes == [torch.bfloat16] * 5


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 3e-2)])
def test_the_kernels_give_the_eager_curve(train, shrink, device, capsys, dtype, tolerance):
    pytest.importorskip("triton")
    shrink(dtype=dtype, layers=1, engram_layers=(0,), eval_batches=1)
    # So few tokens give gradients of low rank, whose rounding Muon would magnify.
    for backend in ("eager", "triton"):
        train(f"--steps 3 --batch-size 1 --seq-len 8 --no-muon --device {device} --backend {backend} --out {backend}")
    assert "Backend: triton" in capsys.readouterr().out
    assert losses("triton") == pytest.approx(losses("eager"), abs=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_kernels_give_the_eager_curve_with_muon(train, shrink, device, dtype):
    """Both backends orthogonalise in 16 bits, whatever the dtype."""
    shrink(dtype=dtype)
    for backend in ("eager", "triton"):
        train(f"--steps 8 --batch-size 16 --seq-len 64 --lr 0.01 --device {device} --backend {backend} --out {backend}")
    assert losses("triton") == pytest.approx(losses("eager"), abs=3e-2)
    assert losses("triton")[-1] < losses("triton")[0] - 0.2


@pytest.mark.gpu
def test_an_update_never_waits_for_the_gpu(device):
    trainer = small_trainer(device, dtype="bfloat16")
    trainer.step()
    batch = trainer.corpus.training_batch(2, 0, 2)
    with forbidden_syncs():
        measured = trainer.update(batch)
    assert 4 < measured["loss"] < 6 and measured["expert_load"][0].sum() == 2 * 16 * 2


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_an_update_that_is_not_finite_is_never_applied(device, fault):
    trainer = small_trainer(device)
    trainer.step()

    def state():
        return trainer.model.state_dict(), list(trainer.optimizer.state.values())

    before, loss = copy.deepcopy(state()), trainer.loss
    if fault == "loss":
        trainer.loss = lambda batch: loss(batch) + math.inf
    else:
        trainer.model.norm.weight.register_hook(lambda grad: grad * math.nan)
    with pytest.raises(train_tiny.UserError, match="at step 2"):
        trainer.step()
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_compiling_happens_once_and_keeps_the_curve(train, shrink, monkeypatch):
    shrink(layers=1, engram_layers=(0,))
    # Tracing is what could repeat. Inductor's code generation would only add minutes.
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    torch.compiler.reset()
    train("--steps 6 --sample-bytes 3 --compile --out compiled")
    assert counter.frame_count == 1
    train("--steps 6 --out plain")
    assert losses("compiled") == pytest.approx(losses("plain"), abs=1e-3)
    assert [sum(row["expert_load"][0]) for row in metrics("compiled")] == [2 * 16 * 2] * 6
