"""A plain transformer's held-out loss, and then with mHC, Engram and SinkhornOptimizer added in turn."""

import argparse
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tiny.settings import PRESETS, Settings
from tiny.text import Corpus, load_text
from train_tiny import Trainer

import nnkit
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
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    training.add_preset(parser)
    add = parser.add_argument
    add("--steps", type=positive, default=400, help="default: %(default)s")
    add("--seeds", type=positive, default=3, metavar="N", help="runs of each variant (default: %(default)s)")
    # A small model's step is bound by the host, so several share the device well.
    add("--processes", type=positive, default=min(os.cpu_count() or 1, 12), metavar="N", help="runs at a time")
    parser.set_defaults(time_limit=3000, job_limit=240)


def _settings(variant: str, preset: str, seed: int) -> Settings:
    return replace(PRESETS[preset].settings, **_SIZES[preset], **VARIANTS[variant], moe=False, seed=seed)


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    for seed in range(options.seeds):
        for variant in VARIANTS:
            sizes: dict[str, Any] = {"seed": seed, "preset": training.preset_of(options)}
            dtype = getattr(torch, _settings(variant, **sizes).dtype)
            # Its length is counted in steps.
            yield Workload("ablation", variant, STEP, options.steps, sizes, {"nnkit": None}, dtype, measure=_train)


def _library_text(preset: str) -> bytes:
    """Python's whole standard library, so that a run is well short of one pass. The tiny preset takes the top level."""
    if preset == "tiny":
        return load_text([])
    paths = []
    for parent, folders, files in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = set(folders) - _NOT_THE_LIBRARY
        paths += [Path(parent, name) for name in files if name.endswith(".py")]
    return load_text([path for path in sorted(paths) if path.is_file() and path.read_bytes().strip()], "latin-1")


def _train(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    settings, steps = _settings(workload.name, **workload.sizes), workload.tokens
    corpus = Corpus(_library_text(workload.sizes["preset"]), settings.seq_len, device)
    # The kernels' interpreter is too slow to train with.
    with nnkit.use_backend("triton" if device.type == "cuda" else "eager"):
        trainer, held_out = Trainer(settings, corpus, device), []
        for step in range(1, steps + 1):
            trainer.step()
            if step % settings.eval_every == 0 or step == steps:
                held_out.append([step, trainer.evaluate()["held_out_loss"]])
    tables = [module.embed.weight for module in trainer.model.modules() if isinstance(module, nnkit.Engram)]
    yield {
        "parameters": sum(param.numel() for param in trainer.parameters),
        "table_parameters": sum(table.numel() for table in tables),
        "held_out": held_out,
        "losses": [round(row["loss"], 4) for row in trainer.history],
    }
