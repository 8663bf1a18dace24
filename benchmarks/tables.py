"""Markdown tables from the JSON of runs. A row, and so a ratio, never mixes two runs."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.workload import STEP, TRAINING

Run = dict[str, Any]

TITLES = {
    "nnkit": "nnkit",
    "tilelang": "TileLang backend",
    "transformer_engine": "TransformerEngine",
    "tile_kernels": "TileKernels",
    "grouped_mm": "grouped_mm",
    "torch_topk": "torch.topk",
    "transformers": "transformers",
    "compile": "torch.compile",
    "eager": "eager",
}


class Row(NamedTuple):
    number: int
    run: Run
    workload: dict[str, Any]

    @property
    def label(self) -> list[str]:
        name = self.workload["name"] + (", per block" if self.workload["blocks"] > 1 else "")
        return [name, re.sub(r"(?<=\d)x", "×", self.workload["shape"]).replace(",", ", "), self.workload["mode"]]

    @property
    def floor_us(self) -> float | None:
        floor = self.workload["floor_bytes"]
        return floor and 1e6 * floor / self.run["copy_bytes_per_s"]

    @property
    def baseline(self) -> dict[str, Any]:
        return self.run["workloads"].get(self.workload["baseline"], {}).get("results", {})

    def result(self, contender: str) -> dict[str, Any]:
        """Where only nnkit runs the workload, the others' results are those of its baseline."""
        return self.workload["results"].get(contender) or (contender != "nnkit" and self.baseline.get(contender)) or {}


def rows(runs: list[Run], suite: str) -> Iterator[Row]:
    for number, run in enumerate(runs, 1):
        if run["suite"] == suite:
            yield from (Row(number, run, workload) for workload in run["workloads"].values())


def figure(value: float | None, unit: float = 1) -> str:
    return "" if value is None else f"{value / unit:,.{0 if value / unit >= 100 else 1}f}"


def markdown(header: list[str], body: list[list[str]]) -> str:
    """Columns with nothing in them are left out."""
    kept = [column for column in range(len(header)) if any(line[column] for line in body)]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join("| " + " | ".join(line[column] for column in kept) + " |" for line in lines)


def _run_number(row: Row, runs: list[Run]) -> str:
    return str(row.number) if len(runs) > 1 else ""


def cell(row: Row, contender: str, metric: str, unit: float = 1) -> str:
    result, ours = row.result(contender), row.result("nnkit").get(metric)
    if metric not in result:
        return "failed" if "error" in result else ""
    ratio = f" ({result[metric] / ours:.2f}×)" if ours and contender != "nnkit" else ""
    return figure(result[metric], unit) + ratio


def times(runs: list[Run], metric: str, suite: str = "ops") -> str:
    body = []
    for row in rows(runs, suite):
        cells = [cell(row, contender, metric) for contender in TITLES]
        ours, floor = row.result("nnkit").get(metric), row.floor_us
        reached = f"{floor / ours:.0%}" if floor and ours else ""
        if any(cells):
            body.append([*row.label, figure(floor), reached, *cells, _run_number(row, runs)])
    return markdown(["µs", "shape", "pass", "floor", "floor ÷ nnkit", *TITLES.values(), "run"], body)


def memory(runs: list[Run]) -> str:
    body = []
    for row in rows(runs, "ops"):
        # A stack's peak is that of all its blocks, so it has no counterpart in a lone block's.
        blocks = row.workload["blocks"]
        cells = [cell(row, name, "peak_bytes", 2**20) if name in row.workload["results"] else "" for name in TITLES]
        if any(cells) and not row.workload["decoding"]:
            name = row.workload["name"] + (f", {blocks} blocks" if blocks > 1 else "")
            body.append([name, *row.label[1:], *cells, _run_number(row, runs)])
    return markdown(["MiB", "shape", "pass", *TITLES.values(), "run"], body)


def experts(runs: list[Run]) -> str:
    body, names = [], ("nnkit", "grouped_mm", "eager")
    for row in rows(runs, "ops"):
        flops = row.workload["details"].get("flops")
        if flops and row.workload["mode"] == TRAINING:
            rates = [
                figure(flops / spent, 1e6) if (spent := row.result(name).get("elapsed_us")) else "" for name in names
            ]
            kept = [cell(row, name, "held_bytes", 2**20) for name in names]
            body.append([row.label[1], *rates, *kept, _run_number(row, runs)])
    header = ["shape", *(f"{name}, {unit}" for unit in ("TFLOP/s", "MiB held") for name in names), "run"]
    return markdown(header, body)


def model(runs: list[Run], suite: str = "model") -> str:
    body = []
    for row in rows(runs, suite):
        result, plain = row.result("nnkit"), row.baseline.get("nnkit", {})
        if "rival_elapsed_us" in result:
            plain = {"elapsed_us": result["rival_elapsed_us"]}
        cells = []
        for metric in ("elapsed_us", "kernel_us"):
            both = metric in result and metric in plain
            ratio = result[metric] / plain[metric] if both else 0
            cost = "" if not both else f" ({ratio - 1:+.1%})" if ratio < 2 else f" ({ratio:.1f}×)"
            cells.append(cell(row, "nnkit", metric, 1000) + cost)
        cells.append(figure(result.get("peak_bytes"), 2**20))
        name = row.label[0] + (", training" if row.workload["mode"] == STEP else "")
        held = figure(result.get("held_bytes"), 2**20) if suite == "model" else ""
        body.append([name, row.label[1], *cells, held, _run_number(row, runs)])
    header = ["workload", "shape", "elapsed, ms", "kernels, ms", "peak, MiB", "held after forward, MiB", "run"]
    return markdown(header, body)


def setups(runs: list[Run]) -> str:
    body = []
    for number, run in enumerate(runs, 1):
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items() if version)
        command = "`" + run["command"].replace("|", r"\|") + "`"
        body.append(
            [str(number), run["card"], figure(run.get("copy_bytes_per_s"), 1e9), versions, command, run["date"]]
        )
    return markdown(["run", "card", "copy, GB/s", "versions", "command", "date"], body)


def summary(run: Run) -> str:
    """For a terminal: a line per workload, then each distinct error."""
    lines = [f"{run['card']}, copy {figure(run['copy_bytes_per_s'], 1e9)} GB/s. Times are kernel/elapsed µs."]
    errors: dict[str, list[str]] = {}
    for row in rows([run], run["suite"]):
        label = " ".join(row.label)
        cells = [f"floor {figure(row.floor_us)}"] if row.floor_us else []
        for contender, result in row.workload["results"].items():
            spent = "/".join(figure(result.get(metric)) or "-" for metric in ("kernel_us", "elapsed_us"))
            cells.append(f"{contender} {spent}")
            if "rival_elapsed_us" in result:
                cells.append(f"rival -/{figure(result['rival_elapsed_us'])}")
            if "error" in result:
                errors.setdefault(f"{contender}: {result['error']}", []).append(label)
            elif run["suite"] not in ("ops", "tilelang") and "peak_bytes" in result:
                cells += [f"{kind} {figure(result[f'{kind}_bytes'], 2**20)} MiB" for kind in ("peak", "held")]
            elif "weight_bytes" in result:
                cells.append(f"weights {figure(result['weight_bytes'], 2**20)} MiB")
        lines.append(f"{label}: {'  '.join(cells)}")
    lines += [f"FAILED {error} ({len(labels)}, first {labels[0]})" for error, labels in errors.items()]
    return "\n".join(lines)
