"""The example's run folders: resuming, interruptions and mistakes."""

import math
import os
import re
import signal
import sys
from hashlib import sha256
from pathlib import Path

import pytest
import torch

from tests.examples import runs as example_runs
from tests.examples.ranks import at_step_3
from tests.examples.runs import (
    assert_same_run,
    await_two_steps,
    checkpoint,
    launch,
    losses,
    metrics,
    train_tiny,
)

in_a_folder_with_text, shrink, train = example_runs.in_a_folder_with_text, example_runs.shrink, example_runs.train
refused = example_runs.refused


def test_default_folders_are_fresh_and_the_seed_decides_the_run(train):
    for flags in ("", "", "--seed 1"):
        train(f"--steps 2 {flags}")
    assert losses("runs/1") == losses("runs/2") != losses("runs/3")
    train("--resume --steps 3")
    assert [len(metrics(f"runs/{number}")) for number in (1, 2, 3)] == [2, 2, 3]


@pytest.mark.parametrize(
    "flags", ["", "--no-mhc --no-sinkhorn --no-muon --seed 3", "--host-tables --engram-table-size 70"]
)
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


def test_a_folder_is_locked_until_its_run_dies_and_then_resumes_without_a_checkpoint(train, capsys):
    with launch("--steps 100000 --checkpoint-every 100000 --seed 3 --out run") as first:
        try:
            await_two_steps(first, "run")
            for flags in ("", "--resume"):
                train(f"--out run --steps 3 {flags}", status=2)
                assert "another run is using run" in capsys.readouterr().err
        finally:
            first.kill()
    before = losses("run")
    train("--out run --resume --steps 2")
    assert losses("run") == pytest.approx(before[:2]) and checkpoint("run")["settings"]["seed"] == 3
    assert not Path("run/.start.pt").exists() and Path("run/.metrics.1.jsonl").read_text().count("\n") == len(before)


def test_a_run_that_died_before_its_first_checkpoint_can_start_afresh(train):
    with at_step_3({0: sys.exit}), pytest.raises(SystemExit):
        train("--steps 9 --out run")
    before = Path("run/metrics.jsonl").read_text()
    for folder in ("run", "whole"):
        train(f"--steps 4 --seed 1 --out {folder}")
    assert_same_run("run", "whole")
    assert Path("run/.metrics.1.jsonl").read_text() == before != ""


def test_a_run_of_format_2_goes_on_without_its_linked_subfolders(train, refused):
    Path("data").mkdir()
    Path("data/text.txt").write_text(Path("text.txt").read_text())
    train("--data data --steps 2 --out new")
    Path("more").mkdir()
    Path("more/text.txt").write_text("more")
    Path("data/more").symlink_to("../more")
    refused("--data data --steps 3 --out new --resume", "the text is not the one")
    Path("old").mkdir()
    state = torch.load(Path(__file__).parent / "old_runs/2-no-sinkhorn.pt", weights_only=True)
    torch.save(state | {"text_digest": sha256(2 * Path("text.txt").read_bytes()).hexdigest()}, "old/checkpoint.pt")
    for steps in (4, 5):
        train(f"--data data --steps {steps} --out old --resume")
    assert len(metrics("old")) == 5


def test_ctrl_c_saves_a_run_that_resumes_exactly(train, capsys):
    # test_ranks.py sends a signal from outside.
    with at_step_3({0: lambda: signal.raise_signal(signal.SIGINT)}):
        train("--steps 100000 --out stopped", status=130)
    assert "Stopped after step 3. Continue with --resume --out stopped" in capsys.readouterr().out
    assert checkpoint("stopped")["history"] == metrics("stopped")
    train("--steps 6 --out stopped --resume")
    train("--steps 6 --out whole")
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
        ("--steps many", "--steps: expected at least 1, as an integer"),
        ("--seed -1", "--seed: expected at least 0"),
        ("--lr nan", "--lr: expected a number"),
        ("--preset huge", "--preset: invalid choice"),
        ("--device cuda:99", r"--device: expected a device of this machine \(cpu"),
        ("--backend tilelang --dtype bfloat16", "^error: backend 'tilelang' cannot run "),
        ("--encoding klingon", "--encoding: expected a text encoding"),
        ("--out text.txt", "File exists: .text.txt"),
        ("--out text.txt/run", "Not a directory"),
        ("--resume", "no checkpoint at runs/1"),
        ("--resume --out folder", "no checkpoint"),
        ("--width 50 --heads 4", "--width 50: expected a multiple of 8, or other --heads"),
        ("--top-k 5", "--top-k 5: expected at most the 4 --experts"),
        ("--steps 5 --cooldown 6", "--cooldown needs --steps 6"),
        ("--width 1048576", "cpu is out of memory; halve --batch-size"),
        ("--batch-size 10000000000", "cpu is out of memory"),
        ("--host-tables --compile", "--host-tables: their lookups break"),
        ("--host-tables --no-sinkhorn", "dense moments for every row"),
        ("--host-tables --no-engram", "there are no tables"),
        ("--engram-table-size 2000000000", "expected at most 2³¹ rows"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(refused, flags, message):
    Path("blank.txt").write_text(" \n")
    Path("binary.dat").write_bytes(bytes(range(256)))
    Path("folder").mkdir()
    refused(flags, message)


def test_an_allocation_that_fails_in_a_step_is_one_line(train, capsys, device):
    with at_step_3({0: lambda: torch.empty(2**50, device=device)}):
        train("--steps 4 --checkpoint-every 2 --out run", status=2)
    assert re.match("error: .*memory", capsys.readouterr().err.splitlines()[-1])
    assert len(checkpoint("run")["history"]) == 2


def test_a_full_disk_is_named_and_spares_the_checkpoint(train, capsys):
    train("--steps 1 --out run")
    Path("run/.checkpoint.pt.partial").symlink_to("/dev/full")
    train("--steps 2 --out run --resume", status=2)
    assert "No space left" in capsys.readouterr().err and len(checkpoint("run")["history"]) == 1


def test_an_npu_needs_torch_npu_and_nothing_else_imports_it(refused, monkeypatch):
    if hasattr(torch, "npu"):
        pytest.skip("torch knows Ascend's devices already")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    refused("--device npu:0", "torch_npu")
    refused("--device tpu", "--device: expected a device of this machine")


def test_a_run_is_neither_overwritten_nor_resumed_as_another(train, refused):
    train("--steps 2 --out run")
    refused("--out run", "already holds a run; add --resume")
    refused("--out run --resume --steps 1", "already at step 2")
    refused("--out run --resume --cooldown 2", "--cooldown needs --steps 4")
    refused("--out run --resume --tokenizer other.json", "started without --tokenizer")
    refused("--out run --resume --seed 1", "started with --seed 0")
    refused("--out run --resume --preset gpu", "started with --preset tiny")
    refused("--out run --resume --accumulate 2", "started with --accumulate 1")
    refused("--out run --resume --no-moe", "started without --no-moe")
    refused("--out run --resume --no-muon", "started without --no-muon")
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
    torch.save(state | {"format_version": 6}, path)
    refused("--out run --resume", "format version 6, expected up to 5")


def test_the_checkpoint_can_be_skipped(train, refused):
    train("--steps 2 --checkpoint-every 1 --no-checkpoint --out run")
    assert sorted(set(os.listdir("run")) - {".lock"}) == ["loss.png", "metrics.jsonl"]
    refused("--out run", "already holds a run; choose another")


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(train, monkeypatch, capsys):
    train("--steps 2 --no-moe --out run")
    loss = train_tiny.Trainer.loss
    monkeypatch.setattr(train_tiny.Trainer, "loss", lambda self, batch: loss(self, batch) * math.nan)
    train("--steps 4 --checkpoint-every 1 --out run --resume", status=2)
    assert "at step 3 the loss is nan" in capsys.readouterr().err
    assert len(metrics("run")) == len(checkpoint("run")["history"]) == 2
