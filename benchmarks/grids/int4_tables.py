"""The tables of int4_gemm and Int4Linear. All times are elapsed."""

from collections.abc import Iterator

from benchmarks.grids.tables import against, cell, latest, matrix, near_floor, region, sentences, spread
from benchmarks.tables import Row, Run, figure
from benchmarks.workload import GRAPH

_METRIC = "elapsed_us"
_PRODUCTS = {"int_mm": "`torch._int_mm`", "linear": "float16"}


def regions(runs: list[Run]) -> dict[str, str]:
    products, layers = latest(runs, "int4", "int4_gemm"), latest(runs, "int4", "int4_linear")
    product_table = matrix(products, ["N × K"], _weight, _tokens, lambda row: cell(row, _METRIC, *_PRODUCTS))
    return {
        "int4_gemm": region(products, product_table, sentences(_product_findings(products))),
        "int4_linear": region(layers, _layers(layers), sentences(_layer_findings(layers))),
    }


def findings(run: Run) -> list[str]:
    products, layers = latest([run], "int4", "int4_gemm"), latest([run], "int4", "int4_linear")
    return sentences([*_product_findings(products), *_layer_findings(layers)])


def _weight(row: Row) -> tuple[str, ...]:
    return ("{n}×{k}".format_map(row.workload["sizes"]),)


def _tokens(row: Row) -> str:
    return f"M {row.workload['tokens']}" + ("" if row.workload["mode"] == GRAPH else ", no graph")


def _tera_operations(row: Row) -> float | None:
    spent = row.result("nnkit").get(_METRIC)
    return spent and row.workload["details"]["operations"] / spent / 1e6


def _product_findings(rows: list[Row]) -> Iterator[tuple[str, str]]:
    for peer, title in _PRODUCTS.items():
        yield f"`int4_gemm` against {title}", against(rows, peer, _METRIC)
    if rates := list(filter(None, map(_tera_operations, rows))):
        yield "TOPS", f"{spread(rows, _tera_operations)}, most {figure(max(rates))}"


def _scales(row: Row) -> str:
    size = row.workload["sizes"]["group_size"]
    return f"groups of {size}" if size else "per channel"


def _weight_memory(row: Row) -> str:
    ours, theirs = (row.result(name).get("weight_bytes") for name in ("nnkit", "linear"))
    return figure(ours, 2**20) + (f" ({ours / theirs:.1%})" if ours and theirs else "")


def _layers(rows: list[Row]) -> str:
    # A failed call has no figure, so a layer's comes from any of its calls.
    memory = {(*_weight(row), _scales(row)): held for row in rows if (held := _weight_memory(row))}

    def layer(row: Row) -> tuple[str, ...]:
        which = (*_weight(row), _scales(row))
        return *which, memory.get(which, "")

    return matrix(rows, ["N × K", "scales", "weights, MiB"], layer, _tokens, lambda row: cell(row, _METRIC, "linear"))


def _layer_findings(rows: list[Row]) -> Iterator[tuple[str, str]]:
    decoding = [row for row in rows if row.workload["decoding"] and row.workload["mode"] == GRAPH]
    for scales in dict.fromkeys(map(_scales, decoding)):
        own, subject = [row for row in decoding if _scales(row) == scales], f"`Int4Linear`, {scales}, M ≤ 32"
        yield f"{subject}, against bfloat16", against(own, "linear", _METRIC)
        yield f"{subject}, floor ÷ elapsed", near_floor(own, _METRIC)
