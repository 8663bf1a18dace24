"""Measures whole training steps of the example's gpu preset, says where their time goes, and times decoding."""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

import nnkit
from benchmarks import breakdown, example, measure, step_tables, untuned
from benchmarks.command import _positive, _save
from benchmarks.example import PRESETS, Reply, Trainer, decoding, graphs, text
from benchmarks.process import Process


class Contender(NamedTuple):
    backend: str
    compile: bool = False
    recompute: bool = False
    # Layers that are alike share one graph, which compiles far sooner than the whole model's.
    by_layer: bool = False


CONTENDERS = {
    "eager": Contender("eager"),
    "compile": Contender("eager", compile=True),
    "compile_layers": Contender("eager", compile=True, by_layer=True),
    "nnkit": Contender("triton"),
    "nnkit_compile": Contender("triton", compile=True),
    "nnkit_recompute": Contender("triton", recompute=True),
}
# The first step compiles. The next few fill the allocator's pools.
_WARM_UP_STEPS = 4
_DECODED_TOKENS = 48
# What the kernels' interpreter can do in seconds.
_DRY_RUN = {"layers": 1, "engram_layers": (0,), "engram_table_size": 16, "width": 24, "batch_size": 1, "seq_len": 8}


class Job:
    """One contender's measurements. `train` comes first."""

    def __init__(self, contender: str, preset: str, steps: int, graph: bool) -> None:
        self.contender, self.steps, self.device = CONTENDERS[contender], steps, example.device_of(preset)
        self.settings, self.on_gpu, self.graph = settings_of(preset), preset == "gpu", graph

    @functools.cached_property
    def trainer(self) -> Trainer:
        # A named backend raises where it declines, so a fallback cannot pass for a kernel.
        nnkit.set_backend(self.contender.backend)
        # The kernels may round mHC's projection to TF32, so torch may too.
        if self.contender.backend == "eager" and self.settings.dtype != "float32":
            torch.set_float32_matmul_precision("high")
        if self.graph and (obstacle := graphs.obstacle(self.settings, self.device)):
            raise ValueError(f"--graph: {obstacle}")
        corpus = text.Corpus(text.load_text([]), self.settings.seq_len, self.device)
        trainer = Trainer(self.settings, corpus, self.device, self.contender.recompute, graph=self.graph)
        if self.contender.compile:
            from torch._functorch import config

            # Otherwise a graph that holds an autograd Function would be traced anew after a warm-up.
            config.autograd_cache_allow_custom_autograd_functions = True
            model = trainer.model
            for part in (model.expand, *model.stack.layers, model.reduce) if self.contender.by_layer else (model,):
                part.compile(fullgraph=True, dynamic=False)
        return trainer

    def warm_up(self) -> Reply:
        """Compile beside other work: no optimizer state takes memory, and no autotuner's choice is kept."""
        batch = self.trainer.corpus.training_batch(self.settings.batch_size, 0, 1)
        with untuned.inductor_autotuners():
            return {"compile_s": self._seconds(lambda: self.trainer.loss(batch).backward())}

    def train(self) -> Reply:
        first = self._seconds(self.trainer.step)
        if self.on_gpu:
            # A graph allocates only in the second step, which captures it.
            torch.cuda.reset_peak_memory_stats()
            for _ in range(_WARM_UP_STEPS):
                self.trainer.step()
        # As in a real run, a step's last kernels overlap the next one's start. Each step waits for its own backward.
        times = [measure._host_time(self.trainer.step) / 1000 for _ in range(self.steps)]
        return {
            "step_ms": statistics.median(times),
            "each_step_ms": [round(each, 2) for each in times],
            "peak_bytes": torch.cuda.max_memory_allocated() if self.on_gpu else None,
            # What a graph keeps between its replays counts only as reserved.
            "reserved_bytes": torch.cuda.memory_reserved() if self.on_gpu else None,
            "compile_s": max(first - statistics.median(times) / 1000, 0),
            "losses": [row["loss"] for row in self.trainer.history],
            "parameters": sum(param.numel() for param in self.trainer.parameters),
        }

    def profile(self) -> Reply:
        measure.start_profiler()
        steps = measure._profiled(self.trainer.step, measure._flusher(), 3)
        return {"kernel_ms": statistics.median(step.total() for step in steps) / 1000}

    def breakdown(self) -> Reply:
        return breakdown.profile_step(self.trainer, self.contender.compile)

    def decode(self) -> Reply:
        """A batch of one, with the sampler."""
        count = min(_DECODED_TOKENS, self.settings.seq_len // 4)
        prompt = self.trainer.corpus.held_out[None, :1].long()
        reply = {}
        for graph in (False,) if graphs.obstacle(self.settings, self.device) else (False, True):
            decoder = decoding.Decoder(self.trainer.model, nnkit.TopKSampler(10, temperature=0.8), graph=graph)
            generate = functools.partial(decoder.generate, prompt, count)
            # The median leaves out the first, which compiles.
            seconds = statistics.median(self._seconds(generate) for _ in range(3 if self.on_gpu else 1))
            reply["graph_token_ms" if graph else "token_ms"] = 1000 * seconds / count
        return reply

    def _seconds(self, call: Callable[[], object]) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait()
        start = time.perf_counter()
        call()
        wait()
        return time.perf_counter() - start


def settings_of(preset: str) -> example.Settings:
    changes: dict[str, Any] = _DRY_RUN if preset == "tiny" else {}
    return dataclasses.replace(PRESETS[preset].settings, **changes)


def _worker(name: str, options: argparse.Namespace) -> Process:
    environment = {"TRITON_INTERPRET": "1"} if options.preset == "tiny" else {}
    job = {"contender": name, "preset": options.preset, "steps": options.steps, "graph": options.graph}
    return example.start_worker("training", environment, **job)


def _measure(name: str, run: dict[str, Any], options: argparse.Namespace) -> None:
    contender, actions = CONTENDERS[name], ["train"]
    if options.preset == "gpu":
        # A replay runs none of the hooks that tell the parts apart.
        actions += ["profile"] if options.graph else ["profile", "breakdown"]
    # The others would decode with the same code.
    actions += ["decode"] if options.decode and not (contender.compile or contender.recompute) else []
    result: Reply = run["results"].setdefault(name, {})
    start, worker = time.monotonic(), _worker(name, options)
    try:
        for action in actions:
            reply = worker.ask(action, None, start + options.job_limit - time.monotonic())
            print(f"{time.monotonic() - start:4.0f} s  {name}, {action}: {reply.get('error', 'done')}", file=sys.stderr)
            result.update({f"{action}_failure": reply} if "error" in reply else reply)
            if "kernel_ms" in result:
                result["idle_ms"] = max(result["step_ms"] - result["kernel_ms"], 0)
            _save(run, options.out)
            # A process that was lost would start again, without its warm-up.
            if "step_ms" not in result or worker._child is None:
                break
    finally:
        worker.stop()


def _warm_up(options: argparse.Namespace) -> bool:
    workers = {name: _worker(name, options) for name in options.contenders if CONTENDERS[name].compile}
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as undo:
        for worker in workers.values():
            undo.callback(worker.kill)
        replies = list(pool.map(lambda worker: worker.ask("warm_up", None, options.job_limit), workers.values()))
    for (name, worker), reply in zip(workers.items(), replies, strict=True):
        worker.stop()
        print(f"{name}:", reply.get("error") or f"compiled in {reply['compile_s']:.0f} s", reply.get("traceback", ""))
    return not any("error" in reply for reply in replies)


def main(argv: list[str] | None = None) -> None:
    parser = example.make_parser("training", __doc__, time_limit=480)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS), help="default: all")
    add("--steps", type=_positive, default=15, help="timed steps (default: %(default)s)")
    add("--graph", action="store_true", help="give every contender the example's --graph")
    add("--no-decode", dest="decode", action="store_false", help="do not time decoding")
    add("--warm-up-only", action="store_true", help="only fill the compiler's cache on disk; may run beside other work")
    options = parser.parse_args(argv)
    if options.worker:
        job = Job(**options.worker)
        return example.serve(lambda action: getattr(job, action)())

    facts = {"settings": dataclasses.asdict(settings_of(options.preset)), "graph": options.graph}
    run = example.begin("training", options, save=not options.warm_up_only, **facts, results={})
    try:
        if options.warm_up_only:
            sys.exit(0 if _warm_up(options) else 1)
        for name in dict.fromkeys(options.contenders):
            _measure(name, run, options)
    except KeyboardInterrupt:
        sys.exit(f"{parser.prog}: interrupted" + (not options.warm_up_only) * f"; see {options.out} for results so far")
    print(step_tables.training(run), f"Wrote {options.out}", sep="\n")
    if any(key.endswith("_failure") for result in run["results"].values() for key in result):
        sys.exit(1)


if __name__ == "__main__":
    main()
