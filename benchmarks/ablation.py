"""Trains a plain transformer, then adds mHC, Engram and SinkhornOptimizer in turn, and compares held-out losses.

Every variant gets the same steps, batches and learning rate. `--plot` draws the JSON of an earlier run.
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import nnkit
from benchmarks import example, step_tables
from benchmarks.command import _positive, _save
from benchmarks.example import PRESETS, Reply, Settings, Trainer, text
from benchmarks.process import Process

VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {"mhc": False, "engram": False, "sinkhorn": False},
    "+ mHC": {"mhc": True, "engram": False, "sinkhorn": False},
    "+ Engram": {"mhc": True, "engram": True, "sinkhorn": False},
    "+ SinkhornOptimizer": {"mhc": True, "engram": True, "sinkhorn": True},
}
_COLOURS = ("#999999", "#e69f00", "#009e73", "#0072b2")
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


def library_text(preset: str) -> bytes:
    """Python's whole standard library, so that a run is well short of one pass. The tiny preset takes the top level."""
    if preset == "tiny":
        return text.load_text([])
    paths = []
    for parent, folders, files in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = set(folders) - _NOT_THE_LIBRARY
        paths += [Path(parent, name) for name in files if name.endswith(".py")]
    return text.load_text([path for path in sorted(paths) if path.is_file() and path.read_bytes().strip()], "latin-1")


def settings_of(preset: str, variant: str, seed: int) -> Settings:
    return dataclasses.replace(PRESETS[preset].settings, **_SIZES[preset], **VARIANTS[variant], moe=False, seed=seed)


def train(preset: str, variant: str, seed: int, steps: int) -> Reply:
    settings, device = settings_of(preset, variant, seed), example.device_of(preset)
    corpus = text.Corpus(library_text(preset), settings.seq_len, device)
    # A named backend raises where it declines, so a fallback cannot pass for a kernel.
    with nnkit.use_backend("triton" if device.type == "cuda" else "eager"):
        trainer, held_out = Trainer(settings, corpus, device), []
        for step in range(1, steps + 1):
            trainer.step()
            if step % settings.eval_every == 0 or step == steps:
                held_out.append([step, trainer.evaluate()["held_out_loss"]])
    tables = [module.embed.weight for module in trainer.model.modules() if isinstance(module, nnkit.Engram)]
    return {
        "parameters": sum(param.numel() for param in trainer.parameters),
        "table_parameters": sum(table.numel() for table in tables),
        "text_bytes": corpus.size,
        "epochs": steps * settings.batch_size * settings.seq_len / len(corpus.training),
        "held_out": held_out,
        "losses": [round(row["loss"], 4) for row in trainer.history],
    }


def draw(run: Any, path: Path) -> None:
    if not isinstance(run, dict) or run.get("suite") != "ablation" or not (finished := step_tables.finished_seeds(run)):
        raise ValueError("expected the output of python -m benchmarks.ablation, with a seed that finished")
    chart = Figure(figsize=(9, 3.8), layout="constrained")
    curves, ends = chart.subplots(1, 2, width_ratios=[3, 2])
    for place, ((variant, results), colour) in enumerate(zip(finished.items(), _COLOURS, strict=True)):
        steps = [step for step, _ in results[0]["held_out"]]
        losses = list(zip(*([loss for _, loss in result["held_out"]] for result in results), strict=True))
        means, label = list(map(statistics.mean, losses)), f"{variant} ({results[0]['parameters'] / 1e6:.1f}M)"
        curves.plot(steps, means, "o-", color=colour, label=label, linewidth=1.3, markersize=3)
        curves.fill_between(steps, list(map(min, losses)), list(map(max, losses)), color=colour, alpha=0.2, linewidth=0)
        ends.plot(losses[-1], [place] * len(results), "o", color=colour, alpha=0.7)
        ends.plot(means[-1], place, "|", color="black", markersize=14)
        ends.annotate(f"{means[-1]:.3f}", (means[-1], place), (0, 10), textcoords="offset points", ha="center")
    curves.set(xlabel="step", ylabel="held-out loss (nats per byte)")
    curves.set_title(f"Mean and range of {len(results)} seed{'s' * (len(results) > 1)}", fontsize=10)
    curves.legend(title="Each adds to the one above (parameters)", frameon=False, fontsize=9, title_fontsize=9)
    ends.set_yticks(range(len(finished)), list(finished))
    ends.set(xlabel="held-out loss (nats per byte)", ylim=(len(finished) - 0.5, -0.7), xmargin=0.15)
    ends.set_title(f"Each seed, and the mean, at step {steps[-1]}", fontsize=10)
    for axes in (curves, ends):
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=110)


def _train_all(run: dict[str, Any], options: argparse.Namespace) -> None:
    # A small model's step is bound by the host, so several share the device well.
    jobs = [{"variant": variant, "seed": seed} for seed in range(options.seeds) for variant in VARIANTS]
    shared = {"preset": options.preset, "steps": options.steps}

    def finish(job: dict[str, Any], worker: Process) -> Reply:
        reply = worker.ask("train", None, options.job_limit)
        worker.stop()
        return job | reply

    workers = [example.start_worker("ablation", {"OMP_NUM_THREADS": "1"}, **job, **shared) for job in jobs]
    pool = ThreadPoolExecutor(options.processes)
    try:
        for future in as_completed([pool.submit(finish, *pair) for pair in zip(jobs, workers, strict=True)]):
            run["results"].append(result := future.result())
            print(f"{result['variant']}, seed {result['seed']}: {result.get('error', 'done')}", file=sys.stderr)
            _save(run, options.out)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()


def main(argv: list[str] | None = None) -> None:
    parser = example.make_parser("ablation", __doc__, time_limit=240)
    add = parser.add_argument
    add("--steps", type=_positive, default=400, help="default: %(default)s")
    add("--seeds", type=_positive, default=3, metavar="N", help="runs of each variant (default: %(default)s)")
    add("--processes", type=_positive, default=min(os.cpu_count() or 1, 12), metavar="N", help="runs at a time")
    add("--plot", type=Path, metavar="JSON", help="train nothing, and draw these results")
    add("--picture", type=Path, default=Path("docs/ablation.png"), help="what --plot writes (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.worker:
        return example.serve(lambda _: train(**options.worker))
    if options.plot:
        try:
            draw(run := json.loads(options.plot.read_text()), options.picture)
        except (OSError, ValueError) as error:
            sys.exit(f"{parser.prog}: --plot {options.plot}: {error}")
        return print(step_tables.ablation(run), f"Wrote {options.picture}", sep="\n")

    settings = dataclasses.asdict(settings_of(options.preset, "plain", 0))
    run = example.begin("ablation", options, steps=options.steps, settings=settings, variants=VARIANTS, results=[])
    try:
        _train_all(run, options)
    except KeyboardInterrupt:
        sys.exit(f"{parser.prog}: interrupted; see {options.out} for results so far")
    print(step_tables.ablation(run), f"Wrote {options.out}", sep="\n")
    if any("error" in result for result in run["results"]):
        sys.exit(1)


if __name__ == "__main__":
    main()
