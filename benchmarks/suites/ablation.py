"""Held-out losses: of a plain transformer with mHC, Engram and the Sinkhorn update added in turn, or by optimizer."""

import argparse
import functools
import math
import os
import statistics
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tiny.settings import PRESETS, Settings
from tiny.text import Corpus, load_text
from torch import Tensor
from train_tiny import Trainer

import nnkit
from benchmarks import measure
from benchmarks.suites import positive, training
from benchmarks.workload import STEP, Result, Workload

# Every variant gets the same steps, batches and learning rate.
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {"mhc": False, "engram": False, "sinkhorn": False},
    "+ mHC": {"mhc": True, "engram": False, "sinkhorn": False},
    "+ Engram": {"mhc": True, "engram": True, "sinkhorn": False},
    "+ SinkhornOptimizer": {"mhc": True, "engram": True, "sinkhorn": True},
}
# The feed-forward layers are dense, and three times `expert_size` wide.
_SIZES: dict[str, dict[str, Any]] = {
    "gpu": {
        **{"width": 512, "layers": 6, "heads": 8, "expert_size": 512, "batch_size": 16, "seq_len": 512},
        **{"engram_layers": (1, 3), "engram_heads": 4, "engram_table_size": 16384, "engram_row_width": 64},
        **{"lr": 1e-3, "warmup_steps": 40, "decay_start": 150, "eval_every": 50, "eval_batches": 8},
    },
    "tiny": {"batch_size": 4, "seq_len": 32, "engram_table_size": 512, "eval_every": 10, "eval_batches": 2},
}
_HYBRID, _ADAMW = "HybridOptimizer", "AdamW"
_RATES = {
    "gpu": {_HYBRID: (2e-4, 5e-4, 1.2e-3), _ADAMW: (1e-4, 2.5e-4, 6e-4)},
    "tiny": {_HYBRID: (3e-3, 6e-3, 1.2e-2), _ADAMW: (1.5e-3, 3e-3, 6e-3)},
}
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    training.add_preset(parser)
    add = parser.add_argument
    add("--steps", type=positive, help="default: 400, or 200 with --optimizers")
    add("--seeds", type=positive, default=3, metavar="N", help="runs of each variant (default: %(default)s)")
    # A small model's step is bound by the host, so several share the device well.
    add("--processes", type=positive, default=min(os.cpu_count() or 1, 12), metavar="N", help="runs at a time")
    add = parser.add_argument_group("the whole preset by optimizer, one seed and one run at a time").add_argument
    add("--optimizers", action="store_true", help="compare HybridOptimizer with AdamW at equal steps and time")
    add("--hybrid-rates", nargs="+", type=_rate, metavar="LR", help="default: three that suit the preset")
    add("--adamw-rates", nargs="+", type=_rate, metavar="LR", help="default: likewise")
    add("--eval-batches", type=positive, default=48, metavar="N", help="held-out batches (default: %(default)s)")
    parser.set_defaults(time_limit=3000, job_limit=240)


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def _settings(variant: str, preset: str, seed: int) -> Settings:
    return replace(PRESETS[preset].settings, **_SIZES[preset], **VARIANTS[variant], moe=False, muon=False, seed=seed)


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    if not options.optimizers and (options.hybrid_rates or options.adamw_rates):
        raise ValueError("--hybrid-rates and --adamw-rates: expected --optimizers too")
    return _by_optimizer(options) if options.optimizers else _by_variant(options)


def _by_variant(options: argparse.Namespace) -> Iterator[Workload]:
    steps = options.steps or 400
    for seed in range(options.seeds):
        for variant in VARIANTS:
            sizes: dict[str, Any] = {"seed": seed, "preset": training.preset_of(options)}
            dtype = getattr(torch, _settings(variant, **sizes).dtype)
            # Its length is counted in steps.
            yield Workload("ablation", variant, STEP, steps, sizes, {"nnkit": None}, dtype, measure=_train)


def _by_optimizer(options: argparse.Namespace) -> Iterator[Workload]:
    """They share a process, in which AdamW's runs learn how long HybridOptimizer's took."""
    preset = training.preset_of(options)
    for name, rates in {_HYBRID: options.hybrid_rates, _ADAMW: options.adamw_rates}.items():
        for lr in rates or _RATES[preset][name]:
            yield Workload(
                "optimizers",
                name,
                STEP,
                options.steps or 200,
                {"preset": preset, "lr": lr},
                {"nnkit": None},
                getattr(torch, PRESETS[preset].settings.dtype),
                measure=_race,
                fresh=False,
                kernels=preset,
                details={"eval_batches": options.eval_batches},
            )


@functools.cache
def _library_text(preset: str) -> bytes:
    """Python's whole standard library, so that a run is well short of one pass. The tiny preset takes the top level."""
    if preset == "tiny":
        return load_text([])
    paths = []
    for parent, folders, files in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = set(folders) - _NOT_THE_LIBRARY
        paths += [Path(parent, name) for name in files if name.endswith(".py")]
    return load_text([path for path in sorted(paths) if path.is_file() and path.read_bytes().strip()], "latin-1")


def _fast_backend(device: torch.device) -> Any:
    # The kernels' interpreter is too slow to train with.
    return nnkit.use_backend("triton" if device.type == "cuda" else "eager")


def _train(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    settings, steps = _settings(workload.name, **workload.sizes), workload.tokens
    corpus = Corpus(_library_text(workload.sizes["preset"]), settings.seq_len, device)
    with _fast_backend(device):
        trainer, held_out = Trainer(settings, corpus, device), []
        for step in range(1, steps + 1):
            trainer.step()
            if step % settings.eval_every == 0 or step == steps:
                held_out.append([step, trainer.evaluate()["held_out_loss"]])
    tables = [module.embed.weight for module in trainer.model.modules() if isinstance(module, nnkit.Engram)]
    yield {
        "parameters": sum(param.numel() for param in trainer.model.parameters()),
        "table_parameters": sum(table.numel() for table in tables),
        "held_out": held_out,
        "losses": [round(row["loss"], 4) for row in trainer.history],
    }


class OnePass(Corpus):
    """Its training sequences do not overlap, and none comes twice."""

    def training_batch(self, batch_size: int, seed: int, step: int) -> Tensor:
        window = len(self._offsets)
        order = np.random.default_rng(seed).permutation(len(self.training) // window)
        if step * batch_size > len(order):
            raise ValueError(f"--steps: the text is used up after {step - 1} steps")
        return self._windows(self.training, window * order[(step - 1) * batch_size : step * batch_size])


# The training time of each of HybridOptimizer's runs in this process.
_hybrid_seconds: list[float] = []


def _seconds(step_us: list[float]) -> float:
    """The first step compiles, so it counts as a typical one."""
    later = step_us[1:] or step_us
    return (sum(step_us[1:]) + statistics.median(later)) / 1e6


def _race(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    """Reads [steps, seconds, held-out loss] after the given steps, and after HybridOptimizer's time for them.

    The schedule does not depend on a run's length, so one run gives both.
    """
    is_hybrid, preset, steps = workload.name == _HYBRID, workload.sizes["preset"], workload.tokens
    changes = {"muon": is_hybrid, "sinkhorn": is_hybrid, "lr": workload.sizes["lr"], **workload.details}
    settings = replace(PRESETS[preset].settings, **changes)
    allowed = statistics.median(_hybrid_seconds) if _hybrid_seconds and not is_hybrid else None
    step_us, at_steps, at_time = list[float](), list[Any](), list[Any]()
    with _fast_backend(device):
        trainer = Trainer(settings, OnePass(_library_text(preset), settings.seq_len, device), device)
        while not at_steps or (allowed and not at_time):
            # A step ends by reading its loss, which waits for the device.
            step_us.append(measure.host_us(trainer.step))
            done, spent = len(step_us), _seconds(step_us)
            is_time_up = allowed and not at_time and done >= min(steps, 2) and spent >= allowed
            if done == steps or is_time_up:
                reading = [done, round(spent, 2), trainer.evaluate()["held_out_loss"]]
                at_steps, at_time = reading if done == steps else at_steps, reading if is_time_up else at_time
    if is_hybrid:
        _hybrid_seconds.append(spent)
        at_time = at_steps
    yield {
        "readings": [at_steps, at_time] if at_time else [at_steps],
        "elapsed_us": statistics.median(step_us),
        "losses": [round(row["loss"], 3) for row in trainer.history],
    }
