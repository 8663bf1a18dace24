"""Engram's large tables: the optimizer's sparse step, and host memory inside the example's model."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from tiny.model import optimizer_for
from tiny.settings import from_preset
from torch import nn
from train_tiny import Trainer

import nnkit
from benchmarks.measure import host_us
from benchmarks.profiler import Call
from benchmarks.workload import FORWARD, STEP, Step, Workload
from nnkit.data import Corpus, Tokenizer, python_sources

LIVE_SHARE = 20
# A row coasts for some 200 steps, so a sparse step's cost rises until then.
WARM_UP_STEPS = 200


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    rows, width, step = options.tokens or 2**24, options.width or 256, partial(_optimizer_step, kind="sparse")
    sparse = Workload("large_tables", "step_sparse", FORWARD, rows, {"width": width}, {"nnkit": step}, torch.float32)
    yield (sparse := replace(sparse, footprint=16 * rows * width))
    others = {"sparse_coasting": partial(step, turns=5)} | {
        kind: partial(step, kind=kind) for kind in ("dense", "adamw")
    }
    for name, build in others.items():
        yield replace(sparse, name=f"step_{name}", contenders={"nnkit": build}, baseline=sparse.key)

    # At full size, the `gpu` preset with a table of 32 GiB.
    small, host, device = options.tokens, partial(_preset_step, host=True), partial(_preset_step, host=False)
    on_host = Workload(
        "large_tables",
        "preset_host",
        FORWARD,
        options.tokens or 8192,
        {"rows": 2**10 if small else 2**27},
        {"nnkit": host},
        rival=device,
        footprint=2**36,
        details={"preset": "tiny" if small else "gpu", "warm_up_steps": 1 if small else WARM_UP_STEPS},
    )
    yield on_host
    yield replace(on_host, name="preset_host_no_prefetch", contenders={"nnkit": partial(host, prefetch=False)})
    # A training step's own warm-up compiles what it needs, and is too long to run twice.
    training = replace(on_host, mode=STEP, rival=None, compile_tokens=0)
    # With its momentum and dense gradient, the large table would not fit on the device.
    yield (on_device := replace(training, name="preset_device", sizes={}, contenders={"nnkit": device}))
    yield replace(training, baseline=on_device.key)


def _optimizer_step(workload: Workload, device: torch.device, kind: str, turns: int = 1) -> Step:
    """`kind` is "sparse", "dense" or "adamw". One row in 20 is live, and has a gradient once in `turns` steps."""
    rows, width = workload.tokens, workload.sizes["width"]
    table = nn.Parameter(torch.zeros(rows, width, device=device))
    live = torch.randperm(rows, device=device)[: max(rows // LIVE_SHARE, turns)]
    grads = [
        torch.sparse_coo_tensor(
            ids[None], torch.randn(len(ids), width, device=device), table.shape, check_invariants=True
        )
        for ids in live.tensor_split(turns)
    ]
    upcoming = itertools.cycle(grads if kind == "sparse" else [grad.to_dense() for grad in grads])
    optimizer = torch.optim.AdamW([table], fused=True) if kind == "adamw" else nnkit.SinkhornOptimizer([table], 1e-3)

    def step() -> None:
        table.grad = next(upcoming)
        optimizer.step()

    for _ in range(turns):
        step()
    return Step(step)


@functools.cache
def _host_layer(*sizes: int, **settings: Any) -> nnkit.Engram:
    """Filling and pinning take many seconds, so the workloads share one."""
    return nnkit.Engram(*sizes, sparse=True, storage="host", **settings)


def _preset_step(workload: Workload, device: torch.device, host: bool, prefetch: bool = True) -> Step:
    """The example's model, whose first Engram layer gets a table of `workload.sizes["rows"]`, if that is given."""
    # Muon's time would hide the tables'.
    settings = from_preset(workload.details["preset"], muon=False)
    settings = replace(settings, host_tables=host, batch_size=max(workload.tokens // settings.seq_len, 1))
    trainer = Trainer(settings, Corpus(python_sources(), Tokenizer.load(None), settings.seq_len), device)
    model: Any = trainer.model
    if "rows" in workload.sizes:
        _enlarge_first_table(model, workload.sizes["rows"], host, device)
    for layer in model.stack.layers:
        # Workloads share the large layer, so each sets this afresh.
        vars(layer).pop("prefetch", None)
        if not prefetch:
            layer.prefetch = lambda rows: None

    if workload.mode == FORWARD:
        # Random bytes make nearly every trigram's rows different ones, which text would not.
        batches = itertools.cycle(torch.randint(256, (16, settings.batch_size, settings.seq_len), device=device))
        return Step(lambda: model(next(batches)))
    trainer.optimizer = optimizer_for(model, settings)

    @torch.enable_grad()
    def train() -> None:
        trainer.step()

    for _ in range(workload.details["warm_up_steps"] if host else 1):
        train()
    facts = {"optimizer_us": _optimizer_us(trainer.optimizer, train, device, nnkit.get_backend(), 9)}
    if host:
        # Without kernels, the CPU steps the host tables.
        facts["cpu_optimizer_us"] = _optimizer_us(trainer.optimizer, train, device, "eager", 3)
    return Step(train, (), **facts)


def _optimizer_us(optimizer: Any, train: Call, device: torch.device, backend: str, repeats: int) -> int:
    """The median time of `optimizer.step` within `train`, clipping included, from an idle device to an idle one."""
    step, times, wait = optimizer.step, list[float](), torch.get_device_module(device).synchronize

    def timed() -> None:
        wait()
        with nnkit.use_backend(backend):
            times.append(host_us(lambda: (step(), wait())))

    with mock.patch.object(optimizer, "step", timed):
        for _ in range(repeats if device.type == "cuda" else 1):
            train()
    return round(statistics.median(times))


def _enlarge_first_table(model: Any, rows: int, host: bool, device: torch.device) -> None:
    place, small = next(each for each in enumerate(model.stack.layers) if isinstance(each[1], nnkit.Engram))
    ngram_hash = model.stack.ngram_hash
    large = nnkit.NgramHash(ngram_hash.vocab_size, rows // small.columns, heads=small.heads)
    ngram_hash.vocab_sizes[0], ngram_hash.offsets[0] = large.vocab_sizes[0], large.offsets[0]
    ngram_hash.num_rows = (*large.num_rows, *ngram_hash.num_rows[1:])
    build = _host_layer if host else nnkit.Engram
    model.stack.layers[place] = build(
        small.hidden_size, large.num_rows[0], heads=small.heads, row_width=small.row_width, device=device
    )
