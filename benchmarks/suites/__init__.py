"""A suite is a module with `workloads(options)`, most important first, and perhaps `add_arguments(parser)`.

One whose runs depend on each other's results also has `prepare(options)` and `upcoming(workloads, results)`. Its runs
share the device, and it continues the results in --out.
"""

import argparse
import importlib
import math
import sys
from pathlib import Path
from types import ModuleType

from benchmarks.workload import Workload

# Some suites run the example, which is a script and not a package.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

NAMES = (
    "ops",
    "attention",
    "model",
    "engram",
    "topk",
    "sampling",
    "int4",
    "muon",
    "tilelang",
    "host",
    "start",
    "training",
    "optimizers",
    "patched",
    "retrofit",
    "ablation",
)


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def workloads(options: argparse.Namespace) -> dict[str, Workload]:
    return {workload.key: workload for workload in load(options.suite).workloads(options)}


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def add_sizes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=positive, help="replaces every workload's token count")
    parser.add_argument("--width", type=positive, help="replaces every workload's width")
