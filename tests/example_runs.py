"""Fixtures and helpers for running the example."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))

import train_tiny  # noqa: E402
from tiny.settings import PRESETS  # noqa: E402

SMALL = "--data text.txt --device cpu --backend auto --batch-size 2 --seq-len 16 --eval-every 4 --sample-bytes 0"
SWITCHES = ("mhc", "engram", "moe", "sinkhorn")


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path, monkeypatch):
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
