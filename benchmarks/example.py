"""What the benchmarks of examples/train_tiny.py share: its modules, their flags, their processes and their JSON."""

import argparse
import datetime
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.command import _command, _positive, _save, _versions
from benchmarks.process import Process

# The examples are scripts, not a package.
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from tiny import decoding, graphs, text
from tiny.settings import PRESETS, Settings
from train_tiny import Trainer

__all__ = ["PRESETS", "Settings", "Trainer", "decoding", "graphs", "text"]

Reply = dict[str, Any]


def make_parser(suite: str, description: str | None, time_limit: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{suite}", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--preset", choices=("gpu", "tiny"), default="gpu", help="tiny runs on the CPU, and only shows that it works")
    add("--out", type=Path, default=Path("runs", f"benchmarks-{suite}.json"), help="default: %(default)s")
    add("--job-limit", type=_positive, default=time_limit, metavar="S", help="for one process (default: %(default)s)")
    # How `start_worker` calls the same module.
    add("--worker", type=json.loads, help=argparse.SUPPRESS)
    return parser


def device_of(preset: str) -> torch.device:
    return torch.device("cuda" if preset == "gpu" else "cpu")


def begin(suite: str, options: argparse.Namespace, save: bool = True, **facts: Any) -> dict[str, Any]:
    """A run's record. Saving it at once shows whether --out can be written."""
    program, on_gpu = f"python -m benchmarks.{suite}", options.preset == "gpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"{program}: needs a CUDA device; --preset tiny only checks that it runs")
    run = {
        "suite": suite,
        "command": _command(program),
        "date": datetime.date.today().isoformat(),
        "card": torch.cuda.get_device_name() if on_gpu else "CPU",
        "versions": _versions(),
        **facts,
    }
    try:
        if save:
            _save(run, options.out)
    except OSError as error:
        sys.exit(f"{program}: --out: {error}")
    # The workers are in sessions of their own, so they must be stopped from here.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run


def start_worker(suite: str, environment: dict[str, str], **job: Any) -> Process:
    # Restarting the profiler's back end is unsafe beside CUDA graphs.
    environment = {"TEARDOWN_CUPTI": "0", **environment}
    return Process([sys.executable, "-m", f"benchmarks.{suite}", "--worker", json.dumps(job)], environment)


def serve(perform: Callable[[str], Reply]) -> None:
    """Answer each request of a `Process` with the result of its action."""
    # Libraries print, so the replies get the real output to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            reply = perform(json.loads(line)[0])
        except Exception as error:
            summary = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
            reply = {"error": summary[:300], "traceback": traceback.format_exc()[-3000:]}
        print(json.dumps(reply | {"usable": True}), file=replies, flush=True)
