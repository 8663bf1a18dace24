"""The tables of top-k and the sampler."""

from collections.abc import Iterator

from benchmarks import tables
from benchmarks.grids.tables import METRICS, against, cell, floor_share, latest, matrix, near_floor, region, sentences
from benchmarks.tables import TITLES, Row, Run

# From here on the bytes set the pace, not the launches.
LARGE_BATCH, LARGE_LENGTH = 256, 131072

_SAMPLING = {
    "topk_sorted": ("Sorted top-k", "torch_topk"),
    "sampler": ("Whole sampler", "transformers"),
    "sampler_top_p": ("Top-p alone", "transformers"),
}
_SPECIAL = ("topk_pattern", "topk_large_k", "topk_odd_length")


def regions(runs: list[Run]) -> dict[str, str]:
    indexer, sampling, special = (latest(runs, "topk", *names) for names in (["topk_indexer"], _SAMPLING, _SPECIAL))
    return {
        "topk": region(indexer, _indexer(indexer), sentences(_indexer_findings(indexer))),
        "topk_special": region(special, _special(special), sentences(_pattern_findings(special))),
        "sampler": region(sampling, _sampling(sampling), sentences(_sampling_findings(sampling))),
    }


def findings(run: Run) -> list[str]:
    rows = list(tables.rows([run], "topk"))
    return sentences([*_indexer_findings(rows), *_sampling_findings(rows), *_pattern_findings(rows)])


def _named(rows: list[Row], name: str) -> list[Row]:
    return [row for row in rows if row.workload["name"] == name]


def _batch(row: Row) -> str:
    return f"batch {row.workload['tokens']}"


def _indexer(rows: list[Row]) -> str:
    def k_and_length(row: Row) -> tuple[str, ...]:
        return tuple(str(row.workload["sizes"][name]) for name in ("k", "length"))

    return matrix(rows, ["k", "length"], k_and_length, _batch, lambda row: cell(row, "elapsed_us", "torch_topk"))


def _indexer_findings(rows: list[Row]) -> Iterator[tuple[str, str]]:
    rows = _named(rows, "topk_indexer")
    large = [row for row in rows if row.workload["tokens"] >= LARGE_BATCH]
    large = [row for row in large if row.workload["sizes"]["length"] >= LARGE_LENGTH]
    where = f"Batch ≥ {LARGE_BATCH} and length ≥ {LARGE_LENGTH}"
    for metric, title in METRICS.items():
        yield f"Indexer against torch.topk, {title}", against(rows, "torch_topk", metric)
        yield f"{where}, {title}", against(large, "torch_topk", metric)
        yield f"{where}, floor ÷ {title}", near_floor(large, metric)


def _special(rows: list[Row]) -> str:
    body = []
    for row in rows:
        share = floor_share(row, "kernel_us")
        cells = [cell(row, metric, "torch_topk") for metric in METRICS]
        body.append([row.label[1], *cells, f"{share:.0%}" if share else ""])
    return tables.markdown(["batch × length × k", *METRICS.values(), "floor ÷ kernel time"], body)


def _pattern_findings(rows: list[Row]) -> Iterator[tuple[str, str]]:
    patterned = _named(rows, "topk_pattern")
    for metric, title in METRICS.items():
        yield f"Equal and sorted rows against torch.topk, {title}", against(patterned, "torch_topk", metric)


def _sampling(rows: list[Row]) -> str:
    def call(row: Row) -> tuple[str, ...]:
        title, peer = _SAMPLING[row.workload["name"]]
        return title, TITLES[peer]

    def both(row: Row) -> str:
        return " / ".join(filter(None, (cell(row, metric, _SAMPLING[row.workload["name"]][1]) for metric in METRICS)))

    return matrix(rows, [" / ".join(METRICS.values()), "against"], call, _batch, both)


def _sampling_findings(rows: list[Row]) -> Iterator[tuple[str, str]]:
    for name, (subject, peer) in _SAMPLING.items():
        for metric, title in METRICS.items():
            yield f"{subject} against {TITLES[peer]}, {title}", against(_named(rows, name), peer, metric)
