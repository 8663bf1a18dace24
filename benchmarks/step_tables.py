"""Markdown tables from the JSON of the suites that time or train whole models."""

import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.tables import Run, markdown

CONTENDER_TITLES = {
    "nnkit": "nnkit",
    "nnkit_compile": "nnkit, compiled",
    "nnkit_recompute": "nnkit, recompute",
    "compile": "eager, compiled",
    "compile_layers": "eager, compiled by layer",
    "eager": "eager",
}


def _by_column(columns: dict[str, dict[str, float | None]], digits: int) -> str:
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    body = [
        [label, *("" if column.get(label) is None else f"{column[label]:.{digits}f}" for column in columns.values())]
        for label in labels
    ]
    return markdown(["", *columns], [line for line in body if any(line[1:])])


def _gib(result: dict[str, Any], key: str = "peak_bytes") -> float | None:
    return result.get(key) and result[key] / 2**30


def training(run: Run) -> str:
    columns, ours = {}, run["results"].get("nnkit", {}).get("step_ms")
    for name in filter(run["results"].__contains__, CONTENDER_TITLES):
        result = run["results"][name]
        step = result.get("step_ms")
        columns[CONTENDER_TITLES[name]] = {
            "ms a step": step,
            "÷ nnkit's": step and ours and step / ours,
            "peak allocated, GiB": _gib(result),
            "reserved, GiB": _gib(result, "reserved_bytes"),
            **{f"loss at step {at + 1}": loss for at, loss in enumerate(result.get("losses", [])) if at in (0, 4)},
            "ms a decoded token": result.get("token_ms"),
            "ms a decoded token, in a graph": result.get("graph_token_ms"),
            "idle, ms": result.get("idle_ms"),
            "kernels, ms": result.get("kernel_ms"),
            **{f"{part}, ms": spent for part, spent in result.get("parts_ms", {}).items()},
        }
    return _by_column(columns, 2)


def patched(run: Run) -> str:
    """The steps at each shape, and then the first shape's by part."""
    body, variants = [], ("unpatched", "patched")
    for shape, record in run["shapes"].items():
        results = [record.get(variant, {}) for variant in variants]
        times = [f"{each['step_ms']:.0f}" if "step_ms" in each else "out of memory" * bool(each) for each in results]
        peaks = [f"{peak:.1f}" if (peak := _gib(each)) else "" for each in results]
        gain = f"{record['speed_up']:.2f}×" if "speed_up" in record else ""
        body.append([shape.replace("x", " × "), *times, gain, *peaks])
    header = [
        "batch × length",
        *(f"{each}, ms" for each in variants),
        "speed-up",
        *(f"{each}, GiB" for each in variants),
    ]
    parts = [
        _by_column({f"{each} at {shape.replace('x', ' × ')}, ms": record[each]["parts_ms"] for each in variants}, 1)
        for shape, record in run["shapes"].items()
        if "speed_up" in record
    ]
    return "\n\n".join([markdown(header, body), *parts[:1]])


def finished_seeds(run: Run) -> dict[str, list[dict[str, Any]]]:
    """Each variant's results in an ablation, for the seeds at which every variant finished."""
    done = {(each["variant"], each["seed"]): each for each in run["results"] if "error" not in each}
    seeds = sorted({seed for _, seed in done if all((variant, seed) in done for variant in run["variants"])})
    return {variant: [done[variant, seed] for seed in seeds] for variant in run["variants"] if seeds}


def ablation(run: Run) -> str:
    body = []
    for variant, results in finished_seeds(run).items():
        last = [result["held_out"][-1][1] for result in results]
        sizes = [f"{results[0][count]:,}" for count in ("parameters", "table_parameters")]
        body.append([variant, *sizes, f"{statistics.mean(last):.3f}", ", ".join(f"{loss:.3f}" for loss in last)])
    return markdown(["", "parameters", "of them in Engram's tables", "held-out loss", "by seed"], body)


TABLES: dict[str, Callable[[Run], str]] = {"training": training, "patched": patched, "ablation": ablation}


def regions(runs: list[Run]) -> dict[str, str]:
    """Each suite's table, from its last run. Training in a CUDA graph has a region of its own."""
    found = dict.fromkeys([*TABLES, "graph"], "")
    for number, run in enumerate(runs, 1):
        if table := TABLES.get(run["suite"]):
            found["graph" if run.get("graph") else run["suite"]] = f"{table(run)}\n\nFrom run {number}."
    return found
