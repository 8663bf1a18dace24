"""Folds results into the stored ones, and rewrites the performance page's tables and pictures from them."""

import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.ablation import sweep
from benchmarks.contenders import CONTENDERS
from benchmarks.results import Results

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_REGION = re.compile(r"(<!-- benchmarks:(\w+) -->\n).*?(<!-- /benchmarks:\2 -->)", re.DOTALL)
_CHARTED = {
    "attention": r"^sparse_attention/.*backward",
    "mhc": r"^mhc_(block|stack)/.*backward",
    "engram": r"^engram_gate/8192x4x4096/.*backward",
    "moe": r"^moe_experts/.*uniform.*backward",
    "muon": r"^orthogonalize/128x.*10 steps",
    "sinkhorn": r"^sinkhorn_update/4194304",
    "sampling": r"^sampler/256x\d+(,top_p=0.9)?/float32",
}
# Eager is left out: its bars would dwarf the rest.
_COLOURS = {
    "nnkit": "#0072b2",
    "transformer_engine": "#009e73",
    "tile_kernels": "#e69f00",
    "cudnn": "#d55e00",
    "sonic_moe": "#56b4e9",
    "grouped_mm": "#cc79a7",
    "gram_newton_schulz": "#c9b800",
    "flashinfer": "#5d3a9b",
    "compile": "#999999",
}


def _kernel_chart(found: Results) -> Figure | None:
    rows = [row for table, keys in _CHARTED.items() for row in tables.rows_of(found, table) if re.search(keys, row.key)]
    ratios = {row: {name: share for name in _COLOURS if (share := row.ratio(name))} for row in rows}
    shown = {row: shares for row, shares in ratios.items() if len(shares) > 1}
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
    labels = [f"{row.name} ({tables.short_name(min(row.cards))})\n{row.shape}" for row in shown]
    axes.set_yticks(centres, labels, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.2, y=0.02)
    axes.set_xlabel("Kernel time, relative to nnkit's", fontsize=9)
    chart.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    return chart


def _ablation_chart(found: Results) -> Figure | None:
    if not (arms := [arm for arm in sweep.sweeps(found, "ablation") if arm.best]):
        return None
    chart, card = Figure(figsize=(12, 5), layout="constrained"), sweep.timed_card(arms)
    by_step, by_time, paired = chart.subplots(1, 3)
    by_time.sharey(by_step)
    for place, arm in enumerate(arms):
        (steps, curves), seconds = arm.curves(), arm.step_seconds(card)
        drawn = [(by_step, steps, curves), *([(by_time, steps * seconds, curves)] if seconds else [])]
        if arm.by_seed.keys() == arms[0].by_seed.keys():
            drawn.append((paired, steps, curves - arms[0].curves()[1]))
        for axes, x, y in drawn:
            axes.plot(x, y.mean(0), "o-", color=f"C{place}", label=arm.title, linewidth=1.3, markersize=3)
            axes.fill_between(x, y.min(0), y.max(0), color=f"C{place}", alpha=0.1, linewidth=0)
    # The first readings would flatten the last, so the scale ends at the worst of those from 40% of the steps on.
    late = [curves[:, steps >= 0.4 * steps[-1]] for steps, curves in (arm.curves() for arm in arms)]
    low, high = min(each.min() for each in late), max(each.max() for each in late)
    margin = max(0.04 * (high - low), 1e-3)
    by_step.set(xlabel="step", ylabel="held-out bits per byte", ylim=(low - margin, high + margin))
    by_time.set_xlabel(f"seconds of training ({card})")
    by_step.axvline(arms[0].best[0]["cooldown_start"], color="grey", linestyle=":", label="cooldown starts")
    paired.set(xlabel="step", ylabel=f"bits per byte, less {arms[0].title}'s at the same seed")
    title = "At the best rate: mean and range over seeds"
    chart.legend(*by_step.get_legend_handles_labels(), title=title, loc="outside lower center", ncols=5, frameon=False)
    for axes in chart.axes:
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
            for axes in chart.axes:
                axes.spines[["top", "right"]].set_visible(False)
            chart.savefig(page.with_name(name), dpi=110)
    print(f"Wrote {page} and {stored}")
