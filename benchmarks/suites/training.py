"""Whole training steps of the example, without and in a CUDA graph, where their time goes, and decoding."""

import argparse
import contextlib
import functools
import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from tiny.model import generate
from tiny.settings import Settings, from_preset
from train_tiny import Trainer

import nnkit
from benchmarks import measure, profiler
from benchmarks.suites import positive
from benchmarks.workload import FORWARD, GRAPH, GRAPH_STEP, STEP, Result, Step, Workload
from nnkit.data import Corpus, Tokenizer, python_sources
from nnkit.optim import _base, hybrid

_CONTENDERS = ("nnkit", "nnkit_no_muon", "nnkit_compile", "nnkit_recompute", "eager", "compile_layers", "compile")
_COMPILED = ("nnkit_compile", "compile_layers", "compile")
# After the first step, these fill the allocator's pools.
_WARM_UP_STEPS = 4
_DECODED_TOKENS = 48
# What the kernels' interpreter can do in seconds.
_TINY = {"layers": 1, "engram_layers": (0,), "engram_table_size": 16, "width": 24, "batch_size": 1, "seq_len": 8}

# The model, apart from nnkit's modules.
_BY_NAME = "by name"
_MODULES = {
    nnkit.MHCExpand: "mHC",
    nnkit.MHCStack: "mHC",
    nnkit.MHCHead: "mHC",
    nnkit.Experts: "experts",
    nnkit.SwiGLU: "experts",
    nnkit.Router: "routing",
    nnkit.NgramHash: "Engram",
    nnkit.Engram: "Engram",
}
_RULES = {"muon": "Muon", "sinkhorn": "Sinkhorn", "adamw": "AdamW"}
_NAMES = {
    "sdpa|flash|fmha|attention|cudnn": "attention",
    "nvjet|gemm|gemv|cutlass|cublas|xmma": "dense products",
}


def add_preset(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=("gpu", "tiny"), help="default: tiny with --device cpu, else gpu")


def preset_of(options: argparse.Namespace) -> str:
    return options.preset or ("gpu" if options.device == "cuda" else "tiny")


def fast_backend(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    # The kernels' interpreter is too slow to train with.
    return nnkit.use_backend("triton" if device.type == "cuda" else "eager")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_preset(parser)
    add = parser.add_argument
    add("--steps", type=positive, default=15, help="timed steps (default: %(default)s)")
    add("--graph", action=argparse.BooleanOptionalAction, help="only in a CUDA graph, or only without (default: both)")
    add("--no-decode", dest="decode", action="store_false", help="do not time decoding")
    # The whole eager model takes minutes to compile.
    parser.set_defaults(time_limit=2400, job_limit=600)


def _settings(preset: str, muon: bool = True) -> Settings:
    changes: dict[str, Any] = _TINY if preset == "tiny" else {}
    return from_preset(preset, **changes, muon=muon)


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    sizes, settings = {"preset": preset_of(options)}, _settings(preset_of(options))
    step = Workload(
        "training",
        "example",
        STEP,
        settings.batch_size * settings.seq_len,
        sizes,
        {name: functools.partial(_backward_step, contender=name) for name in _CONTENDERS},
        getattr(torch, settings.dtype),
        measure=_train,
        footprint=2**34,
        details={"steps": options.steps},
    )
    # The other contenders would decode with the same code.
    token = replace(step, name="example_decoding", tokens=1, contenders={"nnkit": None, "eager": None}, measure=_decode)
    if not options.graph:
        yield from [step, replace(token, mode=FORWARD)] if options.decode else [step]
    if not options.graph and options.device == "cuda":
        backends = {name: functools.partial(_backward_step, contender=name) for name in ("nnkit", "tilelang", "eager")}
        yield replace(step, table="tilelang_training", name="example_on_tilelang", contenders=backends)
    if options.graph or (options.graph is None and options.device == "cuda"):
        # Both steps compile the same kernels.
        step = replace(step, mode=GRAPH_STEP, compile_tokens=None if options.graph else 0)
        yield from [step, replace(token, mode=GRAPH)] if options.decode else [step]


def _trainer(workload: Workload, device: torch.device, contender: str, graph: bool = False) -> Trainer:
    settings = _settings(workload.sizes["preset"], muon=contender != "nnkit_no_muon")
    # The kernels may round mHC's projection to TF32, so torch may too.
    if nnkit.get_backend() == "eager" and settings.dtype != "float32":
        torch.set_float32_matmul_precision("high")
    corpus = Corpus(python_sources(), Tokenizer.load(None), settings.seq_len)
    trainer = Trainer(settings, corpus, device, recompute=contender == "nnkit_recompute", graph=graph)
    if contender in _COMPILED:
        from torch._functorch import config

        # Otherwise a graph that holds an autograd Function would be traced anew after a warm-up.
        config.autograd_cache_allow_custom_autograd_functions = True
        model = trainer.model
        # Layers that are alike share one graph, which compiles far sooner than the whole model's.
        for part in (model.expand, *model.stack.layers, model.reduce) if contender == "compile_layers" else (model,):
            part.compile(fullgraph=True, dynamic=False)
    return trainer


def _backward_step(workload: Workload, device: torch.device, contender: str) -> Step:
    """Fills the compilers' caches on disk, with no optimizer state to take memory from the others."""
    trainer = _trainer(workload, device, contender)
    batch = trainer.corpus.training_batch(trainer.settings.batch_size, 0, 1).to(device)
    return Step(torch.enable_grad()(lambda: trainer.loss(batch).backward()))


def _train(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    trainer = _trainer(workload, device, contender, graph=workload.mode == GRAPH_STEP)
    yield measure.time_training(trainer.step, device, _WARM_UP_STEPS, workload.details["steps"])
    parameters = sum(map(torch.numel, trainer.model.parameters()))
    yield {"losses": [row["loss"] for row in trainer.history], "parameters": parameters}
    if device.type == "cuda":
        measure.start_profiler()
        yield measure.kernel_time(trainer.step, 3)
        # A replay runs none of the calls that tell the parts apart, and the compiler fuses across parts.
        if workload.mode == STEP and contender not in _COMPILED:
            yield profiler.by_part(trainer.step, calls_of(trainer), part_of)


def _decode(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    """A batch of one, with the sampler."""
    trainer, sampler = _trainer(workload, device, contender), nnkit.TopKSampler(10, temperature=0.8)
    # `generate` would go on without a graph.
    if workload.mode == GRAPH and (reason := nnkit.why_not_graphed(trainer.model, workload.dtype)):
        raise ValueError(f"--graph: {reason}")
    tokens = generate(trainer.model.eval(), [ord("\n")], sampler, graph=workload.mode == GRAPH)
    count = min(_DECODED_TOKENS, trainer.settings.seq_len // 4)
    # Each token is read on the host. The median leaves out the first ones, which compile and capture.
    times = [measure.host_us(lambda: list(itertools.islice(tokens, count))) for _ in range(3)]
    yield {"elapsed_us": statistics.median(times) / count}


def calls_of(trainer: Trainer) -> list[tuple[object, str, str]]:
    """The calls that begin a part."""
    calls: list[tuple[object, str, str]] = [(trainer, "loss", _BY_NAME), (hybrid, "balance_trained", "routing")]
    # Beyond its rules and balancing, the optimizer's step only takes the gradients' norm.
    calls += [(trainer.optimizer, "step", "clipping")]
    calls += [(steps, "apply", _RULES[rule]) for rule, steps in _base.RULES.items()]
    for module in trainer.model.modules():
        # Never a block's own `forward`, which would keep the stack from fusing its blocks.
        if isinstance(module, nnkit.MHCBlock):
            calls.append((module.sublayer, "forward", _BY_NAME))
        elif type(module) in _MODULES:
            calls.append((module, "forward", _MODULES[type(module)]))
    return calls


def part_of(marked: str, kernel: str) -> str:
    if marked != _BY_NAME:
        return marked
    named = (part for pattern, part in _NAMES.items() if re.search(pattern, kernel, re.IGNORECASE))
    return next(named, "norms, rotary, casts")
