"""examples/train_tiny.py, driven as a user drives it."""

import dataclasses
import functools
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nnkit

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))

import train_tiny  # noqa: E402
from tiny.model import Transformer  # noqa: E402
from tiny.settings import PRESETS  # noqa: E402

SMALL = "--data text.txt --device cpu --backend auto --batch-size 2 --seq-len 16 --eval-every 4 --sample-bytes 0"
SWITCHES = ("mhc", "engram", "moe", "sinkhorn")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(200)))


@pytest.fixture
def shrink(monkeypatch):
    """Makes the default preset smaller still, with any further changes."""

    def shrink(**changes):
        preset = PRESETS["tiny"]
        sizes = {"width": 32, "heads": 2, "layers": 2, "expert_size": 16, "engram_table_size": 100, "eval_batches": 2}
        schedule = {"engram_layers": (1,), "warmup_steps": 2, "decay_start": 4}
        settings = dataclasses.replace(preset.settings, **sizes | schedule | changes)
        monkeypatch.setitem(PRESETS, "tiny", dataclasses.replace(preset, settings=settings))

    return shrink


@pytest.fixture
def train(shrink):
    shrink()
    return train_in_process


def train_in_process(flags, status=0):
    assert train_tiny.main(f"{SMALL} {flags}".split()) == status


@pytest.fixture
def refused(train, capsys):
    def refused(flags, message):
        before = files()
        capsys.readouterr()
        train(flags, status=2)
        (line,) = capsys.readouterr().err.splitlines()
        assert re.search(message, line), line
        assert files() == before

    return refused


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in metrics(folder)]


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def assert_same_run(folder, other):
    assert metrics(folder) == metrics(other)
    tensors = [
        (state["model"], [o["state"] for o in state["optimizers"]]) for state in map(checkpoint, (folder, other))
    ]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def launch(flags):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "examples/train_tiny.py", *f"{SMALL} {flags}".split()]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_run_learns_and_leaves_its_outputs(train, capsys):
    train("--steps 30 --batch-size 8 --lr 0.02 --sample-bytes 20 --out run")
    rows = metrics("run")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert [row["step"] for row in rows if "held_out_loss" in row] == [1, *range(4, 30, 4), 30]
    assert rows[-1]["forward_gain"] == pytest.approx(1, abs=1e-3) and 0.999 < rows[-1]["backward_gain"] < 1.5
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.1)
    assert rows[-1]["held_out_loss"] < rows[0]["held_out_loss"] - 1.5
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(os.listdir("run")) == ["checkpoint.pt", "loss.png", "metrics.jsonl"]
    out, err = capsys.readouterr()
    assert "Backend: eager\n" in out
    assert re.search(r"[\d,]+ tokens/s.*\nPeak memory: [\d.]+ GiB", out)
    assert len(out.partition("prompt):\n")[2]) > 16 + 10
    assert "30/30" in err


@pytest.mark.parametrize("on", list(itertools.product([True, False], repeat=4)), ids=str)
def test_each_switch_removes_its_part_and_the_rest_trains(train, on):
    on = dict(zip(SWITCHES, on, strict=True))
    train("--steps 4 --sample-bytes 2 --out run " + " ".join(f"--no-{name}" for name in SWITCHES if not on[name]))
    state = checkpoint("run")
    names = " ".join(state["model"])
    has_sinkhorn = any("gamma" in optimizer["param_groups"][0] for optimizer in state["optimizers"])
    assert [".fn" in names, ".wkv." in names, ".experts." in names, has_sinkhorn] == list(on.values())

    torch.manual_seed(0)
    for name, initial in Transformer(dataclasses.replace(PRESETS["tiny"].settings, **on)).named_parameters():
        assert not torch.equal(state["model"][name], initial), f"{name} was not trained"


def test_sinkhorn_gets_the_tables_and_engram_five_times_the_rate(train):
    train("--steps 2 --lr 0.01 --out run")
    state = checkpoint("run")
    sinkhorn = state["optimizers"][0]
    shapes = [sinkhorn["state"][group["params"][0]]["momentum_buffer"].shape for group in sinkhorn["param_groups"]]
    assert shapes == [state["model"][f"{name}.weight"].shape for name in ("embed", "stack.layers.2.embed", "lm_head")]
    assert [group["lr"] for group in sinkhorn["param_groups"]] == pytest.approx([0.01, 0.05, 0.01])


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
    assert any("row_decay" in state for state in checkpoint("host")["optimizers"][0]["state"].values())


def test_no_token_sees_a_later_one():
    model = Transformer(PRESETS["tiny"].settings)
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


def test_a_run_of_format_1_resumes_exactly(train, shrink, capsys):
    shrink(balance_rate=1e-3)
    train("--steps 5 --out whole")
    train("--steps 3 --out old")
    shrink(balance_rate=1e-2)
    state = checkpoint("old")
    del state["settings"]["balance_rate"]
    wrapped = {re.sub(r"\.(?=(gate|experts|shared_experts)\.)", ".moe.", name): name for name in state["model"]}
    assert "stack.layers.1.sublayer.1.moe.gate.weight" in wrapped
    for row in state["history"]:
        del row["expert_load"], row["max_violation"]
    model = {old: state["model"][name] for old, name in wrapped.items()}
    torch.save(state | {"format_version": 1, "model": model}, "old/checkpoint.pt")
    train("--resume --out old")
    train("--resume --out old --steps 5")
    assert "Expert load from step 4 on" in capsys.readouterr().out
    assert metrics("old") == state["history"] + metrics("whole")[3:]
    torch.testing.assert_close(checkpoint("old")["model"], checkpoint("whole")["model"], rtol=0, atol=0)


def test_the_gpu_preset_has_a_billion_parameters():
    settings = PRESETS["gpu"].settings
    with torch.device("meta"):
        model = Transformer(settings)
    assert 0.95e9 < sum(param.numel() for param in model.parameters()) < 1.1e9
    assert (settings.width, settings.dtype, settings.batch_size * settings.seq_len) == (2048, "bfloat16", 8192)


@pytest.mark.parametrize("mhc", [True, False])
def test_bfloat16_holds_from_layer_to_layer(shrink, device, mhc):
    shrink(dtype="bfloat16", mhc=mhc)
    with device:
        model = Transformer(PRESETS["tiny"].settings)
    dtypes = []
    for layer in model.stack.layers:
        layer.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    assert model(torch.randint(256, (2, 8), device=device)).dtype == torch.float32
    assert dtypes == [torch.bfloat16] * 5


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 3e-2)])
def test_the_kernels_give_the_eager_curve(shrink, device, capsys, dtype, tolerance):
    pytest.importorskip("triton")
    shrink(dtype=dtype, layers=1, engram_layers=(0,), eval_batches=1)
    for backend in ("eager", "triton"):
        train_in_process(f"--steps 3 --batch-size 1 --seq-len 8 --device {device} --backend {backend} --out {backend}")
    assert "Backend: triton for mHC, Engram, MoE, the Sinkhorn step; eager for sampling" in capsys.readouterr().out
    assert losses("triton") == pytest.approx(losses("eager"), abs=tolerance)


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once(shrink, device):
    if torch.cuda.get_device_capability(device)[0] not in (9, 10):
        pytest.skip("on this GPU the experts read their loads on the host")
    shrink(dtype="bfloat16")
    settings = PRESETS["tiny"].settings
    trainer = train_tiny.Trainer(settings, train_tiny.Corpus(bytes(range(256)), settings.seq_len, device), device)
    trainer.step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as caught:
            trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_compiling_happens_once_and_keeps_the_curve(shrink, monkeypatch):
    shrink(layers=1, engram_layers=(0,))
    # Tracing is what could repeat. Inductor's code generation would only add minutes.
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    torch.compiler.reset()
    train_in_process("--steps 6 --sample-bytes 3 --compile --out compiled")
    assert counter.frame_count == 1
    train_in_process("--steps 6 --out plain")
    assert losses("compiled") == pytest.approx(losses("plain"), abs=1e-3)
    assert [sum(row["expert_load"][0]) for row in metrics("compiled")] == [2 * 16 * 2] * 6


def test_default_folders_are_fresh_and_the_seed_decides_the_run(train):
    for flags in ("", "", "--seed 1"):
        train(f"--steps 2 {flags}")
    assert losses("runs/1") == losses("runs/2") != losses("runs/3")
    train("--resume --steps 3")
    assert [len(metrics(f"runs/{number}")) for number in (1, 2, 3)] == [2, 2, 3]


@pytest.mark.parametrize("flags", ["", "--no-mhc --no-sinkhorn --seed 3", "--host-tables --engram-table-size 70"])
def test_an_extended_run_equals_an_unbroken_one(train, monkeypatch, flags):
    train(f"--steps 9 --out whole {flags}")
    train(f"--steps 3 --out parts {flags}")
    train(f"--steps 4 --out parts --resume {flags}")
    # The checkpoint remembers the settings and where the text is.
    with monkeypatch.context() as patch:
        patch.chdir("parts")
        assert train_tiny.main(["--resume", "--out=.", "--steps=9", "--device=cpu", "--sample-bytes=0"]) == 0
    assert_same_run("parts", "whole")
    train("--out parts --resume")
    assert_same_run("parts", "whole")


def test_a_run_that_dies_while_saving_resumes_from_the_save_before(train, monkeypatch):
    save = torch.save

    def die_at_step_6(state, file):
        if len(state["history"]) == 6:
            file.write(b"PK")
            raise SystemExit
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(torch, "save", die_at_step_6)
        train("--steps 9 --checkpoint-every 3 --out killed")
    assert (len(metrics("killed")), len(checkpoint("killed")["history"])) == (6, 3)
    with Path("killed/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train("--resume --out killed")
    train("--steps 9 --out whole")
    assert_same_run("killed", "whole")


def test_ctrl_c_saves_a_run_that_resumes_exactly(request):
    with launch("--steps 100000 --out stopped") as process:
        try:
            log, deadline = Path("stopped/metrics.jsonl"), time.monotonic() + 300
            while not (log.exists() and log.read_text().count("\n") >= 2):
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130, err
    assert "--resume --out stopped" in out
    assert checkpoint("stopped")["history"] == metrics("stopped")

    # The order of a sum depends on the number of threads.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    steps = len(metrics("stopped")) + 3
    train_in_process(f"--steps {steps} --out stopped --resume")
    train_in_process(f"--steps {steps} --out whole")
    assert_same_run("stopped", "whole")


def test_triton_on_a_cpu_needs_the_interpreter():
    pytest.importorskip("triton")
    process = launch("--backend triton")
    (line,) = process.communicate(timeout=300)[1].splitlines()
    assert process.returncode == 2
    assert "TRITON_INTERPRET=1" in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "missing.txt does not exist"),
        ("--data blank.txt", "blank.txt holds no text"),
        ("--data folder", "folder holds no text"),
        ("--data binary.dat", "binary.dat is binary"),
        ("--seq-len 5000", "lower --seq-len"),
        ("--steps 0", "--steps: expected at least 1"),
        ("--steps many", "--steps: invalid integer"),
        ("--seed -1", "--seed: expected at least 0"),
        ("--lr nan", "--lr: expected a number"),
        ("--preset huge", "--preset: invalid choice"),
        ("--device cuda:99", r"--device: expected a device of this machine \(cpu"),
        ("--encoding klingon", "--encoding: expected a text encoding"),
        ("--out text.txt", "text.txt is a file"),
        ("--out text.txt/run", "Not a directory"),
        ("--resume", "no numbered run"),
        ("--resume --out folder", "no checkpoint"),
        ("--host-tables --compile", "--host-tables: their lookups break"),
        ("--host-tables --no-sinkhorn", "takes no sparse gradient"),
        ("--host-tables --no-engram", "there are no tables"),
        ("--engram-table-size 2000000000", "expected at most 2³¹ rows"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(refused, flags, message):
    Path("blank.txt").write_text(" \n")
    Path("binary.dat").write_bytes(bytes(range(256)))
    Path("folder").mkdir()
    refused(flags, message)


def test_a_run_is_neither_overwritten_nor_resumed_as_another(train, refused):
    train("--steps 2 --out run")
    refused("--out run", "already holds a run; add --resume")
    refused("--out run --resume --steps 1", "already at step 2")
    refused("--out run --resume --seed 1", "started with --seed 0")
    refused("--out run --resume --preset gpu", "started with --preset tiny")
    refused("--out run --resume --no-moe", "started without --no-moe")
    Path("text.txt").write_text(Path("text.txt").read_text().replace("7", "8"))
    refused("--out run --resume", "the text is not the one")


def test_a_damaged_checkpoint_is_refused(train, refused):
    train("--steps 1 --out run")
    path, state = Path("run/checkpoint.pt"), checkpoint("run")
    whole = path.read_bytes()
    weights = state["model"]["embed.weight"].numpy().tobytes()
    for damaged in (b"", whole[: len(whole) // 2], whole.replace(weights, weights[::-1])):
        path.write_bytes(damaged)
        refused("--out run --resume", "is damaged")
    torch.save(state | {"format_version": 3}, path)
    refused("--out run --resume", "format version 3, expected 2")


def test_the_checkpoint_can_be_skipped(train, refused):
    train("--steps 2 --checkpoint-every 1 --no-checkpoint --out run")
    assert sorted(os.listdir("run")) == ["loss.png", "metrics.jsonl"]
    refused("--out run", "already holds a run; choose another")


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(train, monkeypatch, capsys):
    train("--steps 2 --no-moe --out run")
    loss = train_tiny.Trainer.loss
    monkeypatch.setattr(train_tiny.Trainer, "loss", lambda self, batch: loss(self, batch) * math.nan)
    train("--steps 4 --checkpoint-every 1 --out run --resume", status=2)
    assert "at step 3 the loss is nan" in capsys.readouterr().err
    assert len(metrics("run")) == len(checkpoint("run")["history"]) == 2
