"""What the grids' tables share. Each ratio is a peer's time over nnkit's, within one run."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean

from benchmarks import tables
from benchmarks.tables import Row, Run, figure

METRICS = {"elapsed_us": "elapsed", "kernel_us": "kernel time"}


def latest(runs: list[Run], suite: str, *names: str) -> list[Row]:
    """The workloads of these names. One that several runs hold comes from the last."""
    chosen = {tuple(row.label): row for row in tables.rows(runs, suite) if row.workload["name"] in names}
    return list(chosen.values())


def ratio(row: Row, peer: str, metric: str) -> float | None:
    ours, theirs = row.result("nnkit").get(metric), row.result(peer).get(metric)
    return theirs / ours if ours and theirs else None


def floor_share(row: Row, metric: str) -> float | None:
    ours = row.result("nnkit").get(metric)
    return row.floor_us / ours if ours and row.floor_us else None


def cell(row: Row, metric: str, *peers: str) -> str:
    """nnkit's time, and in brackets the ratio to each peer that ran."""
    spent = tables.cell(row, "nnkit", metric)
    ratios = [ratio(row, peer, metric) for peer in peers]
    if not any(ratios):
        return spent
    return f"{spent} ({', '.join(f'{each:.2f}×' if each else '-' for each in ratios)})"


def matrix(
    rows: list[Row],
    header: list[str],
    down: Callable[[Row], tuple[str, ...]],
    across: Callable[[Row], str],
    fill: Callable[[Row], str],
) -> str:
    """`down` gives the cells under `header`, and `across` the title of a row's column."""
    cells = {(down(row), across(row)): fill(row) for row in rows}
    lines, columns = dict.fromkeys(map(down, rows)), dict.fromkeys(map(across, rows))
    body = [[*line, *(cells.get((line, column), "") for column in columns)] for line in lines]
    return tables.markdown([*header, *columns], body)


def spread(rows: list[Row], value: Callable[[Row], float | None], form: Callable[[float], str] = figure) -> str:
    """The geometric mean and the least value. It says how many shapes are missing, since they flatter both."""
    known = [(each, row.label[1]) for row in rows if (each := value(row))]
    if not known:
        return ""
    least, shape = min(known)
    count = f"{len(known)} of {len(rows)}" if len(known) < len(rows) else str(len(rows))
    mean = geometric_mean(each for each, _ in known)
    return f"geometric mean {form(mean)} over {count} shape{'s' * (len(rows) > 1)}, least {form(least)} at {shape}"


def against(rows: list[Row], peer: str, metric: str) -> str:
    """`spread` of the ratios, on the shapes that the peer takes."""
    shared = [row for row in rows if row.result(peer)]
    return spread(shared, lambda row: ratio(row, peer, metric), "{:.2f}×".format)


def near_floor(rows: list[Row], metric: str) -> str:
    return spread(rows, lambda row: floor_share(row, metric), "{:.0%}".format)


def sentences(findings: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{subject}: {finding}." for subject, finding in findings if finding]


def region(rows: list[Row], table: str, lines: Iterable[str] = ()) -> str:
    """A table, and a list that ends with the runs that it comes from."""
    if not table:
        return ""
    numbers = sorted({row.number for row in rows})
    source = f"From run{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}."
    return table + "\n\n" + "\n".join(f"- {line}" for line in (*lines, source))
