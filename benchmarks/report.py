"""Folds results into the stored ones, and rewrites the performance page's tables and pictures from them."""

import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.contenders import CONTENDERS
from benchmarks.results import Results

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_REGION = re.compile(r"(<!-- benchmarks:(\w+) -->\n).*?(<!-- /benchmarks:\2 -->)", re.DOTALL)
_CHARTED = r"^(mhc_block|mhc_stack|mhc_stack_single_pass|engram_gate|moe_experts)/.*backward|^sinkhorn_update"
# Eager is left out: its bars would dwarf the rest.
_COLOURS = {
    "nnkit": "#0072b2",
    "transformer_engine": "#009e73",
    "tile_kernels": "#e69f00",
    "grouped_mm": "#cc79a7",
    "compile": "#999999",
}


def _kernel_chart(found: Results) -> Figure | None:
    rows = [row for table in ("mhc", "engram", "moe", "sinkhorn") for row in tables.rows_of(found, table)]
    ratios = {row: {name: share for name in _COLOURS if (share := row.ratio(name))} for row in rows}
    shown = {row: shares for row, shares in ratios.items() if len(shares) > 1 and re.search(_CHARTED, row.key)}
    if not shown:
        return None
    chart = Figure(figsize=(8, 1.1 + 0.17 * sum(len(shares) + 1 for shares in shown.values())), layout="constrained")
    axes, top, centres = chart.subplots(), 0, []
    legend: dict[str, Any] = {}
    for row, shares in shown.items():
        for place, (name, share) in enumerate(shares.items(), top):
            bars = legend[CONTENDERS[name].title] = axes.barh(place, share, height=0.9, color=_COLOURS[name])
            label = f"{tables.figure(row.results[name][row.metric])} µs" + f", {share:.2f}×" * (name != "nnkit")
            axes.bar_label(bars, [label], padding=3, fontsize=8)
        if floor := row.floor_share():
            legend["floor"] = axes.vlines(floor, top - 0.5, top + len(shares) - 0.5, color="black", linewidth=1.2)
        centres.append(top + (len(shares) - 1) / 2)
        top += len(shares) + 1
    axes.set_yticks(centres, [f"{row.name}\n{row.shape}" for row in shown], fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.2, y=0.02)
    cards = ", ".join(sorted({card for row in shown for card in row.cards}))
    axes.set_xlabel(f"Kernel time of a training step, relative to nnkit's ({cards})", fontsize=9)
    chart.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=6, frameon=False, fontsize=9)
    return chart


def _ablation_chart(found: Results) -> Figure | None:
    if not (finished := tables.finished_seeds(tables.rows_of(found, "ablation"))):
        return None
    chart = Figure(figsize=(7, 3.8), layout="constrained")
    axes = chart.subplots()
    for variant, results in finished.items():
        steps = [step for step, _ in results[0]["held_out"]]
        losses = list(zip(*([loss for _, loss in result["held_out"]] for result in results), strict=True))
        axes.plot(steps, list(map(statistics.mean, losses)), "o-", label=variant, linewidth=1.3, markersize=3)
        axes.fill_between(steps, list(map(min, losses)), list(map(max, losses)), alpha=0.2, linewidth=0)
    axes.set(xlabel="step", ylabel="held-out loss (nats per byte)")
    axes.legend(title=f"Mean and range of {len(results)} seed{'s' * (len(results) > 1)}", frameon=False)
    axes.grid(alpha=0.3)
    return chart


def update(page: Path, stored: Path, files: list[Path]) -> None:
    """Nothing is written unless every file and every marked region of the page is understood."""
    found, text = Results.load(stored) if stored.exists() else Results(), page.read_text(encoding="utf-8")
    for newer in map(Results.load, files):
        found.fold(newer)
        for failure in newer.failures():
            print(failure)
    regions = {table: tables.write(found, table) for table in tables.TABLES} | {"setups": tables.setups(found)}
    marked = {match[2] for match in _REGION.finditer(text)}
    if not marked or not marked <= regions.keys():
        raise ValueError(f"{page}: expected regions among {list(regions)}, got {sorted(marked)}")

    found.save(stored)
    blocks = {name: f"\n{region}\n\n" if region else "" for name, region in regions.items()}
    page.write_text(_REGION.sub(lambda match: match[1] + blocks[match[2]] + match[3], text), encoding="utf-8")
    for name, chart in {"performance.png": _kernel_chart(found), "ablation.png": _ablation_chart(found)}.items():
        if chart:
            chart.axes[0].spines[["top", "right"]].set_visible(False)
            chart.savefig(page.with_name(name), dpi=110)
    print(f"Wrote {page} and {stored}")
