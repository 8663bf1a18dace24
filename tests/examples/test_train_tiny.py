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
import signal
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import nnkit
from tests.examples import runs as example_runs
from tests.examples.ranks import at_step_3
from tests.examples.runs import (
    PRESETS,
    SWITCHES,
    assert_same_run,
    checkpoint,
    forbidden_syncs,
    losses,
    metrics,
    model_of,
    small_trainer,
    train_in_process,
    train_tiny,
    write_tokenizer,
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
    for name, initial in model_of(dataclasses.replace(PRESETS["tiny"], **on)).named_parameters():
        assert not torch.equal(state["model"][name], initial), f"{name} was not trained"


@pytest.mark.parametrize("flags", ["", "--no-sinkhorn", "--no-muon", "--no-sinkhorn --no-muon --engram-lr-factor 2"])
def test_each_part_has_its_rule_and_engram_a_multiple_of_the_rate(train, flags):
    train(f"--steps 1 --lr 0.01 --out run {flags}")
    groups = checkpoint("run")["optimizer"]["param_groups"]
    assert {group["lr"] for group in groups} == {0.005}
    found = {name: (g["rule"], g["lr_factor"], g["weight_decay"]) for g in groups for name in g["param_names"]}
    table, matrix = ("adamw" if rule in flags else rule for rule in ("sinkhorn", "muon"))
    assert found["embed.weight"] == found["lm_head.weight"] == (table, 1, 0)
    assert found["stack.layers.2.embed.weight"] == (table, 2 if "factor" in flags else 5, 0)
    assert found["stack.layers.1.sublayer.1.experts.down_proj"] == (matrix, 1, 0.1)
    assert found["norm.weight"] == ("adamw", 1, 0 if "muon" in flags else 0.1)


def test_the_sizes_follow_the_flags(train):
    train("--steps 2 --width 48 --layers 1 --experts 3 --top-k 1 --streams 2 --compressed-attention --out run")
    shapes = {name.removeprefix("stack.layers."): [*each.shape] for name, each in checkpoint("run")["model"].items()}
    assert shapes["0.gate.weight_hidden"] == [2, 48] and shapes["1.sublayer.1.sinks"] == [3]
    assert shapes["2.sublayer.1.experts.down_proj"] == [3, 48, 24] and "3.fn" not in shapes
    assert sum(metrics("run")[0]["expert_load"][0]) == 2 * 16


def test_accumulated_passes_make_the_run_of_one_large_batch(train):
    train("--steps 4 --no-muon --batch-size 6 --out whole")
    train("--steps 2 --no-muon --batch-size 2 --accumulate 3 --out parts")
    train("--steps 4 --batch-size 3 --accumulate 2 --out parts --resume")
    torch.testing.assert_close(metrics("parts"), metrics("whole"), rtol=0, atol=1e-4)


def test_a_cooldown_may_be_added_on_resuming_and_is_remembered(train):
    train("--steps 6 --lr 0.01 --cooldown 3 --out whole")
    rates = [0.005, 0.01, 0.01, 0.0075, 0.005 * (4 / 5) ** 0.5, 0.0025 * (4 / 6) ** 0.5]
    assert [row["lr"] for row in metrics("whole")] == pytest.approx(rates)
    train("--steps 2 --lr 0.01 --out parts")
    with at_step_3({0: lambda: signal.raise_signal(signal.SIGINT)}):
        train("--steps 6 --cooldown 3 --out parts --resume", status=130)
    train("--out parts --resume")
    example_runs.assert_same_run("parts", "whole")


def test_the_loss_in_chunks_is_the_loss_and_keeps_one_chunks_logits(monkeypatch, device):
    with device:
        model, batch = model_of(example_runs.shrunk(layers=1, engram=False, mhc=False)), torch.randint(256, (3, 8))
    whole = torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    monkeypatch.setattr("tiny.model.LOGITS_AT_ONCE", 5 * 256)
    rows, saved = [], []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        chunked = model(batch[:, :-1], batch[:, 1:])
    # The head's own weight has 32 rows, transposed.
    assert rows == [5, 5, 5, 5, 1] and {len(each) for each in saved if each.shape[-1:] == (256,)} == {1, 32}
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, model.parameters())) for loss in (chunked, whole)))


def test_bits_per_byte_count_the_text_whatever_the_tokenizer(train):
    write_tokenizer()
    for name, flags in {"bytes": "", "tokens": "--tokenizer tokenizer.json"}.items():
        train(f"--steps 1 --eval-batches 8 --out {name} {flags}")
    tokenizer, text = train_tiny.Tokenizer.load("tokenizer.json"), Path("text.txt").read_text()[-200:]
    for name, share in {"bytes": 1, "tokens": len(tokenizer.encode(text)) / len(text)}.items():
        (row,) = metrics(name)
        assert row["bits_per_byte"] == pytest.approx(row["held_out_loss"] / math.log(2) * share, rel=0.05)
    assert share < 0.7


def test_the_models_flops_are_those_that_torch_counts():
    settings = dataclasses.replace(PRESETS["tiny"], layers=1, engram_layers=(0,), mhc=False)
    model = model_of(settings)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.randint(256, (1, 64))).sum().backward()
    # torch counts the masked half of attention too.
    masked = 12 * settings.width * 64 / 2
    assert train_tiny.report.flops_per_token(model, settings) + masked == pytest.approx(
        counter.get_total_flops() / 64, rel=0.01
    )


@pytest.mark.parametrize("compressed", [False, True])
def test_a_rank_without_sequences_gives_every_parameter_a_gradient_of_zero(device, compressed):
    trainer = small_trainer(device, dtype="bfloat16", compressed_attention=compressed)
    trainer.loss(torch.zeros(0, 17, dtype=torch.int64, device=device)).backward()
    assert [name for name, each in trainer.model.named_parameters() if each.grad is None or each.grad.any()] == []


@pytest.mark.gpu
def test_a_run_on_a_gpu_reports_its_utilisation(train, device, capsys):
    train(f"--steps 7 --compressed-attention --dtype bfloat16 --sample-bytes 20 --device {device}")
    assert re.search(r"Model FLOP utilisation: [\d.]+ TFLOP/s, .*\nPeak memory: .* allocated", capsys.readouterr().out)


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


@pytest.mark.parametrize("changes", [{}, {"compressed_attention": True, "mhc": False}], ids=str)
@torch.no_grad()
def test_no_token_sees_a_later_one_or_another_document(changes):
    model = model_of(dataclasses.replace(PRESETS["tiny"], **changes))
    tokens = torch.randint(2, 256, (2, 12))
    packed = torch.cat([torch.randint(2, 256, (2, 5)), torch.zeros(2, 1, dtype=torch.int64), tokens], dim=1)
    torch.testing.assert_close(model(packed)[:, 5:], model(packed[:, 5:]))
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


@pytest.mark.parametrize("name", ["1-default", "2-host-tables", "2-no-sinkhorn", "3-no-engram", "4-muon"])
def test_a_run_of_an_earlier_format_goes_on_as_it_would_have(train, capsys, name):
    """The commit that losses.json names wrote the checkpoint after step 3, and went on from it to those losses."""
    stored = Path(__file__).with_name("old_runs")
    Path("run").mkdir()
    shutil.copy(stored / f"{name}.pt", "run/checkpoint.pt")
    for steps in (3, 6, 9):
        train(f"--resume --out run --steps {steps}")
    assert losses("run") == pytest.approx(json.loads((stored / "losses.json").read_text())[name]["losses"], abs=1e-5)
    state = checkpoint("run")
    assert (state["format_version"], state["settings"]["muon"]) == (5, name == "4-muon")
    assert {int(each["step"]) for each in state["optimizer"]["state"].values()} == {9}
    # Format 1 differs in this setting of the tables, and recorded no loads.
    rounding = {g["stochastic_rounding"] for g in state["optimizer"]["param_groups"] if g["rule"] == "sinkhorn"}
    assert name != "1-default" or (rounding == {False} and "Expert load from step 4 on" in capsys.readouterr().out)


@pytest.mark.parametrize(("flags", "lr"), [("", 1.2e-3), ("--no-muon", 2e-4), ("--no-muon --lr 0.5", 0.5)])
def test_the_default_rate_suits_the_recipe(flags, lr):
    assert train_tiny.settings_from(train_tiny.parse(["--preset", "gpu", *flags.split()])).lr == lr


def test_the_gpu_preset_has_a_billion_parameters():
    settings = PRESETS["gpu"]
    with torch.device("meta"):
        model = model_of(settings)
    assert 0.95e9 < sum(param.numel() for param in model.parameters()) < 1.1e9
    assert (settings.width, settings.dtype, settings.batch_size * settings.seq_len) == (2048, "bfloat16", 8192)


@pytest.mark.parametrize("mhc", [True, False])
def test_bfloat16_holds_from_layer_to_layer(shrink, device, mhc):
    shrink(dtype="bfloat16", mhc=mhc)
    with device:
        model = model_of(PRESETS["tiny"])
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


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_tilelang_follows_eager_resumes_and_samples(train, shrink, device, capsys, dtype, tilelang_backend):
    shrink(dtype=dtype)
    tolerance = 2e-3 if dtype == "float32" else 3e-2
    flags = f"--batch-size 16 --seq-len 64 --lr 0.01 --device {device} --sample-bytes 12"
    for backend in ("eager", "tilelang"):
        train(f"{flags} --steps 6 --backend {backend} --out {backend}")
    assert losses("tilelang") == pytest.approx(losses("eager"), abs=tolerance)
    assert losses("tilelang")[-1] < losses("tilelang")[0] - 0.2
    whole = capsys.readouterr().out

    train(f"{flags} --steps 3 --backend tilelang --out halves")
    train(f"{flags} --steps 6 --backend tilelang --out halves --resume")
    assert "Backend: tilelang" in whole and losses("halves") == pytest.approx(losses("tilelang"), abs=tolerance)
    # On a GPU, torch's attention adds its gradients in no fixed order.
    if device.type == "cpu":
        assert_same_run("halves", "tilelang")
        assert capsys.readouterr().out.split("Sample (")[-1] == whole.split("Sample (")[-1]
    assert whole.count("Sample (") == 2


@pytest.mark.gpu
def test_an_update_never_waits_for_the_gpu(device):
    trainer = small_trainer(device, dtype="bfloat16")
    trainer.step()
    batch = trainer.corpus.training_batch(2, 0, 2).to(device)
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
