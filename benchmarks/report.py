"""Rewrites the marked regions of the performance page, and its chart, from the JSON of one or more runs."""

import argparse
import json
import re
import sys
from pathlib import Path

from benchmarks import chart, step_tables, tables
from benchmarks.grids import int4_tables, topk_tables

_REGION = re.compile(r"(<!-- benchmarks:(\w+) -->\n).*?(<!-- /benchmarks:\2 -->)", re.DOTALL)


def _load(path: Path) -> tables.Run:
    try:
        run = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path}: expected JSON: {error}") from None
    if not isinstance(run, dict) or not (
        {"suite", "workloads"} <= run.keys() or run.get("suite") in step_tables.TABLES
    ):
        raise ValueError(f"{path}: expected the output of python -m benchmarks")
    return run


def rewrite(page: Path, runs: list[tables.Run]) -> None:
    """Every region is replaced, so that the page holds figures from these runs only."""
    text, picture = page.read_text(encoding="utf-8"), page.with_suffix(".png")
    regions = {
        "runs": tables.setups(runs),
        "chart": "",
        "kernel": tables.times(runs, "kernel_us"),
        "elapsed": tables.times(runs, "elapsed_us"),
        "tilelang": tables.times(runs, "kernel_us", "tilelang"),
        "memory": tables.memory(runs),
        "model": tables.model(runs),
        "experts": tables.experts(runs),
        "engram": tables.model(runs, "engram"),
        **step_tables.regions(runs),
        **topk_tables.regions(runs),
        **int4_tables.regions(runs),
    }
    marked = {match[2] for match in _REGION.finditer(text)}
    if not marked or not marked <= regions.keys():
        raise ValueError(f"{page}: expected regions among {list(regions)}, got {sorted(marked)}")
    if "chart" in marked and chart.draw(runs, picture):
        regions["chart"] = f"![Kernel times of the main workloads, relative to nnkit's]({picture.name})"
    text = _REGION.sub(lambda match: f"{match[1]}\n{regions[match[2]] or 'Not measured.'}\n\n{match[3]}", text)
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--page", type=Path, default=Path("docs/performance.md"), help="default: %(default)s")
    options = parser.parse_args()
    try:
        rewrite(options.page, [_load(path) for path in options.runs])
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"Wrote {options.page}")


if __name__ == "__main__":
    main()
