"""A bar chart of the headline workloads."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.tables import TITLES, Row, Run, figure, rows

# Eager is left out: its bars would dwarf the rest.
_COLOURS = {
    "nnkit": "#0072b2",
    "transformer_engine": "#009e73",
    "tile_kernels": "#e69f00",
    "grouped_mm": "#cc79a7",
    "compile": "#999999",
}
_TRAINING = ("mhc_block", "mhc_stack", "mhc_stack_single_pass", "engram_gate", "moe_experts")


def _times(row: Row) -> dict[str, float]:
    return {name: row.result(name)["kernel_us"] for name in _COLOURS if "kernel_us" in row.result(name)}


def _is_headline(row: Row) -> bool:
    name, mode = row.workload["name"], row.workload["mode"]
    return name == "sinkhorn_update" or (name in _TRAINING and mode == "forward+backward")


def draw(runs: list[Run], path: Path) -> bool:
    """False if there is nothing to compare. A workload that several runs hold is drawn from the fullest, then last."""
    shown: dict[tuple[str, ...], Row] = {}
    for row in filter(_is_headline, rows(runs, "ops")):
        label, times = tuple(row.label), _times(row)
        if "nnkit" in times and len(times) >= max(2, len(_times(shown.get(label, row)))):
            shown[label] = row
    if not shown:
        return False

    chart = Figure(figsize=(8, 1.1 + 0.17 * sum(len(_times(row)) + 1 for row in shown.values())), layout="constrained")
    axes, top, centres = chart.subplots(), 0, []
    legend: dict[str, Any] = {}
    for row in shown.values():
        times = _times(row)
        for place, (name, spent) in enumerate(times.items(), top):
            bars = legend[TITLES[name]] = axes.barh(place, spent / times["nnkit"], height=0.9, color=_COLOURS[name])
            ratio = "" if name == "nnkit" else f", {spent / times['nnkit']:.2f}×"
            axes.bar_label(bars, [f"{figure(spent)} µs{ratio}"], padding=3, fontsize=8)
        if row.floor_us:
            ends = top - 0.5, top + len(times) - 0.5
            legend["floor"] = axes.plot([row.floor_us / times["nnkit"]] * 2, ends, color="black", linewidth=1.2)[0]
        centres.append(top + (len(times) - 1) / 2)
        top += len(times) + 1
    axes.set_yticks(centres, ["\n".join(label[:2]) for label in shown], fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.2, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    cards = ", ".join(dict.fromkeys(row.run["card"] for row in shown.values()))
    axes.set_xlabel(f"Kernel time of a training step, relative to nnkit's ({cards})", fontsize=9)
    chart.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=6, frameon=False, fontsize=9)
    chart.savefig(path, dpi=110)
    return True
