"""Markdown tables of results, for the page and the terminal. A ratio only compares figures of one run."""

import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks.ablation import sweep
from benchmarks.contenders import CONTENDERS
from benchmarks.results import Results
from benchmarks.workload import FORWARD, GRAPH, GRAPH_STEP, STEP, TRAINING, Result

# A line of a table: each column's title, and its cell.
Line = dict[str, str]
_MIB, _GIB = 2**20, 2**30
_OTHERS = {name: contender.title for name, contender in CONTENDERS.items() if name != "nnkit"}


class Row:
    """One workload's results."""

    def __init__(self, found: Results, table: str, key: str) -> None:
        self.found, self.key, self.runs, self.record = found, key, found.runs, found.workloads[f"{table}/{key}"]
        self.name, self.mode = self.record["name"], self.record["mode"]
        self.shape = re.sub(r"(?<=\d)x", "×", self.record["shape"]).replace(",", ", ")
        self.baseline = found.workloads.get(f"{table}/{self.record['baseline']}", {}).get("results", {})
        self.ours = self.record["results"].get("nnkit", {})
        # Where only nnkit runs the workload, the others' results are those of its baseline.
        self.results = self.baseline | self.record["results"] | {"nnkit": self.ours}
        self.cards = {self.runs[result["run"]]["card"] for result in self.record["results"].values()}
        # A graph's replay has no gaps between its kernels, and is not profiled.
        self.metric = "elapsed_us" if self.mode == GRAPH or "CPU" in self.cards else "kernel_us"
        # Outside a graph, a few tokens take the host's time.
        if "in_a_row_us" in self.ours:
            self.metric, self.mode = "in_a_row_us", "in a row"

    def ratio(self, contender: str) -> float | None:
        return ratio(self.results.get(contender, {}), self.ours, self.metric)

    def floor_share(self) -> float | None:
        floor, spent = self.record["floor_bytes"], self.ours.get(self.metric)
        return 1e6 * floor / self.runs[self.ours["run"]]["copy_bytes_per_s"] / spent if floor and spent else None

    def is_lost(self) -> bool:
        return any((self.ratio(name) or 1) < 0.995 for name in self.results)


def ratio(result: Result, other: Result, metric: str) -> float | None:
    comparable = result.get(metric) and other.get(metric) and result["run"] == other["run"]
    return result[metric] / other[metric] if comparable else None


def figure(value: float | None, unit: float = 1) -> str:
    return "" if value is None else f"{value / unit:,.{0 if value / unit >= 100 else 1}f}"


def _times(value: float) -> str:
    return f"{value:.{1 if value >= 10 else 2}f}×"


def _cell(result: Result, metric: str, unit: float = 1, against: Result | None = None) -> str:
    """A figure, and in brackets its ratio to another result's."""
    if metric not in result:
        return "out of memory" if result.get("out_of_memory") else "failed" if "error" in result else ""
    share = ratio(result, against, metric) if against and against is not result else None
    return figure(result[metric], unit) + (f" ({_times(share)})" if share else "")


def markdown(lines: Sequence[Line]) -> str:
    """Columns with nothing in them are left out."""
    every_title = dict.fromkeys(title for line in lines for title in line)
    titles = [title for title in every_title if any(line.get(title) for line in lines)]
    body = [titles, *([line.get(title, "") for title in titles] for line in lines)]
    head, *rest = ("| " + " | ".join(cells) + " |" for cells in body)
    return "\n".join([head, "|---" * len(titles) + "|", *rest]) if titles else ""


def _card(row: Row, rows: list[Row]) -> Line:
    """A column for a table that has figures from several cards."""
    is_mixed = any(each.cards != row.cards for each in rows)
    return {"card": ", ".join(sorted(map(short_name, row.cards)))} if is_mixed else {}


def short_name(card: str) -> str:
    return card.removeprefix("NVIDIA ").split()[0]


def _ops(rows: list[Row], **memory: str) -> Iterator[Line]:
    """`memory` gives the results' fields to show, and their titles. The brackets hold the least of the others."""
    for row in rows:
        spent, share, operations = row.ours.get(row.metric), row.floor_share(), row.record["details"].get("operations")
        line = {"op": f"{row.name} {row.shape}"} | _card(row, rows)
        if any(each.mode != FORWARD for each in rows):
            line["pass"] = "both" if row.mode == TRAINING else row.mode
        line |= {"µs": _cell(row.ours, row.metric), "floor": f"{share:.0%}" if share else ""}
        line["TOP/s"] = figure(operations / spent, 1e6) if operations and spent else ""
        for name, title in _OTHERS.items():
            result, share = row.results.get(name, {}), row.ratio(name)
            line[title] = _times(share) if share else _cell(result, row.metric) + " µs" * (row.metric in result)
        for field, title in memory.items():
            others = [each[field] for name, each in row.record["results"].items() if name != "nnkit" and field in each]
            least = f" ({figure(min(others), _MIB)})" if others else ""
            line[title] = figure(row.ours[field], _MIB) + least if field in row.ours else ""
        yield line


def _tilelang(rows: list[Row]) -> Iterator[Line]:
    for row, line in zip(rows, _ops(rows), strict=True):
        share, slower = row.floor_share(), row.ratio("tilelang")
        yield line | {"TileLang's floor": f"{share / slower:.0%}" if share and slower else ""}


def _sampling(rows: list[Row]) -> Iterator[Line]:
    for row, line in zip(rows, _ops(rows), strict=True):
        yield {"op": line["op"], "logits": row.key.split("/")[2]} | line


def _means(rows: list[Row], name: str) -> Iterator[str]:
    """The ratios over all shapes of an op. It says how many are missing, since they flatter both figures."""
    for peer, title in _OTHERS.items():
        shared = [row for row in rows if row.name == name and peer in row.results]
        if known := list(filter(None, (row.ratio(peer) for row in shared))):
            count = f"{len(known)} of {len(shared)}" if len(known) < len(shared) else len(shared)
            spread = f"geometric mean {_times(statistics.geometric_mean(known))}, least {_times(min(known))}"
            yield f"- {name} against {title}, {count} shape{'s' * (len(shared) > 1)}: {spread}."


def _muon(rows: list[Row]) -> Iterator[Line]:
    """Elapsed times, because torch's Muon launches each matrix's products on their own."""
    for row in rows:
        line = {"ms": f"{row.name} {row.shape}"}
        line |= {
            each.title: _cell(row.results.get(name, {}), "elapsed_us", 1000, row.ours)
            for name, each in CONTENDERS.items()
        }
        errors = [row.results.get(name, {}).get("error_ppm") for name in ("nnkit", "gram_newton_schulz", "eager")]
        line["errors, %"] = ", ".join(f"{error / 1e4:.2f}" for error in errors if error is not None)
        yield line | {"peak MiB": figure(row.ours.get("peak_bytes"), _MIB)}


def _networks(rows: list[Row]) -> Iterator[Line]:
    for row in rows:
        baseline = row.baseline.get("nnkit")
        rival = row.ours | {"elapsed_us": row.ours["rival_elapsed_us"]} if "rival_elapsed_us" in row.ours else None
        yield {
            "workload": f"{row.name} {row.shape}" + ", training" * (row.mode == STEP),
            **_card(row, rows),
            "ms": _cell(row.ours, "elapsed_us", 1000, rival or baseline),
            "kernels, ms": _cell(row.ours, "kernel_us", 1000, baseline),
            "optimizer, ms": figure(row.ours.get("optimizer_us"), 1000),
            "on the CPU, ms": figure(row.ours.get("cpu_optimizer_us"), 1000),
            "peak MiB": figure(row.ours.get("peak_bytes"), _MIB),
            "held MiB": figure(row.ours.get("held_bytes"), _MIB) if row.mode == TRAINING else "",
        }


def _host(rows: list[Row]) -> Iterator[Line]:
    for row in rows:
        calls = row.ours.get("calls_us", {})
        for module, spent in calls.items():
            cells = {mode: f"{figure(us)} ({us / calls['nn.Linear'][mode]:.1f}×)" for mode, us in spent.items()}
            yield {"module": f"`{module}`"} | {f"{mode}, µs": cell for mode, cell in cells.items()}


def _start(rows: list[Row]) -> Iterator[Line]:
    titles = {"cold_us": "empty cache, s", "warm_us": "full cache, s"}
    for row in rows:
        line = {title: _cell(row.ours, field, 1e6) for field, title in titles.items()}
        yield {"until": f"{row.name} {row.shape}"} | line


def _training(rows: list[Row]) -> Iterator[Line]:
    titles = {STEP: "step", GRAPH_STEP: "in a graph", FORWARD: "decoded token", GRAPH: "token in a graph"}
    for name, contender in CONTENDERS.items():
        results = {row.mode: row.results[name] for row in rows if row.results.get(name)}
        line = dict.fromkeys(titles.values(), "")
        line |= {titles[row.mode]: _cell(row.results.get(name, {}), "elapsed_us", 1000, row.ours) for row in rows}
        step = results.get(STEP) or results.get(GRAPH_STEP, {})
        line |= {"step's kernels": figure(step.get("kernel_us"), 1000), "GiB": figure(step.get("peak_bytes"), _GIB)}
        line["fifth loss"] = "".join(f"{loss:.2f}" for loss in step.get("losses", [])[4:5])
        if results:
            yield {"ms": contender.title} | line


def _patched(rows: list[Row]) -> Iterator[Line]:
    for row in rows:
        line = {"batch×length": "×".join(row.shape.split("×")[:2])}
        for title, name in (("patched", "nnkit"), ("unpatched", "transformers")):
            result = row.results.get(name, {})
            slowed = ", short of memory" if result.get("allocation_retries") else ""
            line[f"{title}, ms"] = _cell(result, "elapsed_us", 1000, row.ours) + slowed
            line[f"{title}, GiB"] = figure(result.get("peak_bytes"), _GIB)
        yield line


def _longest(rows: list[Row]) -> Iterator[Line]:
    for title, name in (("patched", "nnkit"), ("unpatched", "transformers")):
        result = rows[0].results.get(name, {})
        yield {
            "within 78 GiB": title,
            "longest sequence": figure(result.get("longest")),
            "ms": _cell(result, "elapsed_us", 1000),
            "GiB": figure(result.get("peak_bytes"), _GIB),
            "out of memory at": figure(result.get("too_long")),
        }


def _parts(rows: list[Row]) -> Iterator[Line]:
    """Of the first workload only. The brackets hold mHC's share of the step's kernels."""
    for name in ("nnkit", "nnkit_no_muon", "tilelang", "transformers", "eager"):
        if parts := rows[0].results.get(name, {}).get("parts_ms"):
            cells = {part: figure(spent) for part, spent in parts.items() if spent >= 0.05}
            if "mHC" in cells:
                cells["mHC"] += f" ({parts['mHC'] / sum(parts.values()):.1%})"
            yield {"ms": CONTENDERS[name].title} | cells


def outcome(run: Result) -> str:
    return (
        f"{run['bits_per_byte']:.4f} bits per byte" if "bits_per_byte" in run else f"diverged at {run['diverged_at']}"
    )


def _seeds(runs: list[Result]) -> Line:
    bits = [run["bits_per_byte"] for run in runs if "bits_per_byte" in run]
    line = {"bits per byte": f"{statistics.mean(bits):.4f}" if bits else ""}
    if len(bits) > 1:
        line["bits per byte"] += f" ± {statistics.stdev(bits):.4f}"
    return line | {"by seed": ", ".join(outcome(run).removesuffix(" bits per byte") for run in runs)}


def _difference(arm: sweep.Sweep, first: sweep.Sweep) -> str:
    """Seed by seed. A seed gives every arm the same batches, so this varies far less than either figure."""
    gaps = [bits - first.by_seed[seed] for seed, bits in arm.by_seed.items() if seed in first.by_seed]
    return f"{statistics.mean(gaps):+.3f} ± {statistics.stdev(gaps):.3f}" if len(gaps) > 1 and arm is not first else ""


def _ablation(rows: list[Row]) -> Iterator[Line]:
    """Each arm's best rate is bold. ± is the standard deviation over the seeds at that rate."""
    if not (arms := sweep.sweeps(rows[0].found, "ablation")):
        return
    card, (time, at_time) = sweep.timed_card(arms), sweep.at_equal_time(arms)
    rates = sorted({lr for arm in arms for lr in arm.tried})
    for arm in arms:
        run, tried = next(iter(arm.runs.values())), arm.tried
        line = {"arm": arm.title}
        line["parameters (active), M"] = f"{run['parameters'] / 1e6:.1f} ({run['active_parameters'] / 1e6:.1f})"
        for lr in rates:
            cell = "" if lr not in tried else "diverged" if tried[lr] == math.inf else f"{tried[lr]:.4f}"
            is_edge = len(tried) > 1 and lr in (min(tried), max(tried))
            line[f"rate {lr:g}"] = f"**{cell}**" + " (edge)" * is_edge if lr == arm.best_rate else cell
        line |= _seeds(arm.at(arm.best_rate)) | {f"less {arms[0].title}": _difference(arm, arms[0])}
        line["ms a step"] = figure(arm.step_seconds(card), 1e-3)
        yield line | {f"after {time:.1f} s": f"{at_time[arm.title]:.3f}" if arm.title in at_time else ""}


def _stability(rows: list[Row]) -> Iterator[Line]:
    """The norm and the gains are the largest at any seed."""
    peaks = {"grad_norm": "gradient's norm", "forward_gain": "forward gain", "backward_gain": "backward gain"}
    for arm in sweep.sweeps(rows[0].found, "stability"):
        for lr in sorted({lr for lr, _ in arm.runs}):
            line = {"residual": arm.title, "rate": f"{lr:g}"} | _seeds(arm.at(lr))
            for name, title in peaks.items():
                values = [run[name] for run in arm.at(lr) if name in run]
                line[f"peak {title}"] = f"{max(values):.4g}" if values else ""
            yield line


def reading(steps: int, seconds: float, loss: float) -> str:
    return f"{loss:.3f} ({steps} steps, {seconds:.1f} s)"


def _optimizers(rows: list[Row]) -> Iterator[Line]:
    """The held-out losses. Each optimizer's best in a column is bold."""
    for row in sorted(rows, key=lambda row: (row.name == "AdamW", row.record["sizes"]["lr"])):
        line = {"optimizer": row.name, "peak rate": f"{row.record['sizes']['lr']:g}", "equal steps": "failed"}
        length = row.shape.partition(",")[0]
        rivals = [each.ours.get("readings", []) for each in rows if each.key.startswith(f"{row.name}/{length},")]
        for at, own in enumerate(row.ours.get("readings", [])):
            is_best = own[2] == min(each[at][2] for each in rivals if len(each) > at)
            line[("equal steps", "equal time")[at]] = f"**{reading(*own)}**" if is_best else reading(*own)
        yield line


class Table(NamedTuple):
    # Each makes the lines of one table.
    writers: list[Callable[[list[Row]], Iterator[Line]]]
    # The page shows the workloads whose keys match this, and the ops at which another contender is faster.
    shown: str = ""
    # Ops with so many shapes that their mean follows the table.
    averaged: tuple[str, ...] = ()


_with_peak = partial(_ops, peak_bytes="peak MiB")
TABLES = {
    "mhc": Table([_with_peak], r"block/(8192x4x4096|1x4x4096)|x4096.*backward|multilayer.*x4096"),
    "engram": Table([_with_peak], r"gate/8192x4x4096|(gate|conv|lookup)/.*backward|hash/|hash_and.*forward"),
    "moe": Table(
        [partial(_with_peak, held_bytes="held MiB")],
        r"experts/((1|8|64)x.*graph|16384.*uniform.*backward|16384x2048.*skewed.*backward)|^topk|x256x6,",
    ),
    "attention": Table([_with_peak]),
    "sinkhorn": Table([_with_peak]),
    "muon": Table([_muon]),
    "activation": Table([_ops], r"backward|scaled"),
    "quant": Table(
        [partial(_ops, weight_bytes="weights, MiB")],
        r"(quant|quantize)/[^=]*$|gemm/2048x10240|linear/(32x57344|2048x)",
        ("int4_gemm",),
    ),
    "selection": Table(
        [_ops],
        r"indexer/(6x1024|256x131072|256x1048576)x1024|(sorted|large_k)/256",
        ("topk_indexer", "topk_pattern"),
    ),
    "sampling": Table([_sampling]),
    "tilelang": Table([_tilelang], r"backward|hash|recompute|^sinkhorn_update/4194304"),
    "tilelang_training": Table([_training, _parts]),
    "model": Table([_networks], r"/8192x(4x)?7168/"),
    "large_tables": Table([_networks], r"/(8192|16777216)[x/]"),
    "host": Table([_host], r"/16x2048/"),
    "start": Table([_start]),
    "training": Table([_training, _parts], r",gpu/"),
    "patched": Table([_patched, _parts], r"x4x32x1/"),
    "longest": Table([_longest], r"x4x32x1/"),
    "retrofit": Table([_networks]),
    "ablation": Table([_ablation]),
    "stability": Table([_stability]),
    "optimizers": Table([_optimizers], r",gpu,"),
}


def rows_of(found: Results, table: str, everything: bool = False) -> list[Row]:
    keys = [key.partition("/")[2] for key in found.workloads if key.startswith(f"{table}/")]
    rows = [Row(found, table, key) for key in keys]
    return [row for row in rows if everything or re.search(TABLES[table].shown, row.key) or row.is_lost()]


def write(found: Results, table: str, everything: bool = False) -> str:
    # A new family of ops has a table before the page has a place for it.
    writers, _, averaged = TABLES.get(table, Table([_with_peak]))
    if not (rows := rows_of(found, table, everything)):
        return ""
    blocks = [markdown(list(writer(rows))) for writer in writers]
    blocks.append("\n".join(line for name in averaged for line in _means(rows_of(found, table, True), name)))
    if (cards := {card for row in rows for card in row.cards}) != {next(iter(found.runs.values()))["card"]}:
        blocks.append(f"Measured on: {', '.join(sorted(cards))}.")
    return "\n\n".join(filter(None, blocks))


def setups(found: Results) -> str:
    cards: dict[str, dict[str, Any]] = {}
    for run in found.runs.values():
        for package, version in run["versions"].items():
            cards.setdefault(run["card"], {}).setdefault(package, set()).add(version or "none")
    return "\n".join(
        f"- {card}: " + ", ".join(f"{package} {' or '.join(sorted(each))}" for package, each in versions.items()) + "."
        for card, versions in cards.items()
    )


def summary(found: Results) -> str:
    """For a terminal: every row of a run, then each distinct error."""
    written = [
        write(found, table, everything=True) for table in dict.fromkeys(k.split("/")[0] for k in found.workloads)
    ]
    return "\n\n".join(filter(None, [setups(found), *written, "\n".join(found.failures())]))
