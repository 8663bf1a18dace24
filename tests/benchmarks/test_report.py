"""Tables from made-up results, and the page from the stored ones."""

import shutil

import pytest

from benchmarks import report, results, tables
from benchmarks.results import Results
from tests.benchmarks.runs import workloads


def made_up(suite, times, name="first", card="card"):
    """`times` maps the start of a workload's key to each contender's µs or result. None is a failure."""
    found = Results({name: {"card": card, "versions": {}, "command": "command", "copy_bytes_per_s": 3e12}})
    listed = workloads(suite)
    for start, spent in times.items():
        workload = next(each for key, each in listed.items() if key.startswith(start))
        for contender, us in spent.items():
            result = us if isinstance(us, dict) else {"kernel_us": us, "elapsed_us": us} if us else {"error": "lost"}
            found.add(workload, contender, result | {"run": name})
    return found


def lines_of(found, table, everything=False):
    return tables.write(found, table, everything).splitlines()[2:]


def test_ratios_stay_within_a_run():
    block = {"nnkit": 1000, "transformer_engine": 1800, "compile": None}
    found = made_up("ops", {"mhc_block/": block, "mhc_stack/": {"nnkit": 900}})
    assert lines_of(found, "mhc") == [
        "| mhc_block 8192×4×4096 | both | 1,000 | 83% | 1.80× | failed |",
        "| mhc_stack 8192×4×4096 | both | 900 |  | 2.00× | failed |",
    ]
    found.fold(made_up("ops", {"mhc_stack/": {"nnkit": 600}}, "second"))
    assert lines_of(found, "mhc") == [
        "| mhc_block 8192×4×4096 | both | 1,000 | 83% | 1.80× | failed |",
        "| mhc_stack 8192×4×4096 | both | 600 |  | 1,800 µs | failed |",
    ]


def test_folding_replaces_only_what_was_measured_again():
    step, in_graph = "example/8192,gpu/bfloat16/step", "example/8192,gpu/bfloat16/graph_step"
    found = made_up("training", {step: {"nnkit": 9e3, "eager": 27e3, "compile": 12e3}, in_graph: {"nnkit": 6e3}})
    found.fold(made_up("training", {step: {"nnkit": 7e3, "eager": 28e3, "compile": None}}, "second"))
    assert lines_of(found, "training") == [
        "| nnkit | 7.0 | 6.0 | 7.0 |",
        "| torch.compile | 12.0 |  | 12.0 |",
        "| eager | 28.0 (4.00×) |  | 28.0 |",
    ]
    assert list(found.runs) == ["first", "second"]
    found.fold(made_up("training", {step: {"compile": 11e3}, in_graph: {"nnkit": 5e3}}, "third", "other card"))
    assert list(found.runs) == ["second", "third"]
    assert lines_of(found, "training")[-1] == "Measured on: card, other card."


def test_the_page_shows_an_op_that_loses_at_any_shape():
    times = {"topk_indexer/6x4096x512/": {"nnkit": 10, "torch_topk": 20}}
    assert tables.write(made_up("topk", times), "selection") == ""
    times["topk_indexer/6x16384x512/"] = {"nnkit": 10, "torch_topk": 9}
    assert lines_of(made_up("topk", times), "selection")[:2] == ["| topk_indexer 6×16384×512 | 10.0 | 1% | 0.90× |", ""]


def test_a_mean_says_how_many_shapes_are_missing():
    times = {
        "topk_indexer/6x256x512/": {"nnkit": 3},
        "topk_indexer/6x131072x512/": {"nnkit": 30, "torch_topk": 60},
        "topk_indexer/256x131072x512/": {"nnkit": 50, "torch_topk": 400},
        "topk_indexer/512x131072x512/": {"nnkit": None, "torch_topk": 800},
    }
    assert lines_of(made_up("topk", times), "selection", everything=True) == [
        "| topk_indexer 6×256×512 | 3.0 | 0% |  |",
        "| topk_indexer 6×131072×512 | 30.0 | 2% | 2.00× |",
        "| topk_indexer 256×131072×512 | 50.0 | 45% | 8.00× |",
        "| topk_indexer 512×131072×512 | failed |  | 800 µs |",
        "",
        "- topk_indexer against torch.topk, 2 of 3 shapes: geometric mean 4.00×, least 2.00×.",
    ]


def test_the_int4_rows_have_rates_and_weights():
    layers = {"nnkit": {"elapsed_us": 20, "weight_bytes": 2**25}, "linear": {"elapsed_us": 50, "weight_bytes": 2**27}}
    times = {
        "int4_gemm/256x4096x4096/": {"nnkit": 10, "int_mm": 10, "linear": 20},
        "int4_gemm/1024x4096x4096/": {"nnkit": 40, "int_mm": 160, "linear": None},
        "int4_linear/1x8192x8192/bfloat16/graph": layers,
    }
    assert lines_of(made_up("int4", times), "quant", everything=True) == [
        "| int4_gemm 256×4096×4096 | graph | 10.0 |  | 859 | 1.00× | 2.00× |  |",
        "| int4_gemm 1024×4096×4096 | graph | 40.0 |  | 859 | 4.00× | failed |  |",
        "| int4_linear 1×8192×8192 | graph | 20.0 | 56% |  |  | 2.50× | 32.0 (128) |",
        "",
        "- int4_gemm against torch._int_mm, 2 shapes: geometric mean 2.00×, least 1.00×.",
        "- int4_gemm against 16-bit, 1 of 2 shapes: geometric mean 2.00×, least 2.00×.",
    ]


def test_host_times_are_multiples_of_a_linear_layer():
    calls = {"nn.Linear": {"forward": 16, "forward+backward": 150}, "TopKSampler": {"forward": 48}}
    assert lines_of(made_up("host", {"modules": {"nnkit": {"calls_us": calls}}}), "host") == [
        "| `nn.Linear` | 16.0 (1.0×) | 150 (1.0×) |",
        "| `TopKSampler` | 48.0 (3.0×) |  |",
    ]


def test_the_report_rewrites_only_marked_regions(tmp_path):
    page, stored, files = tmp_path / "page.md", tmp_path / "stored.json", [tmp_path / "ops", tmp_path / "model"]
    region = "<!-- benchmarks:{0} -->\nstale\n<!-- /benchmarks:{0} -->\n".format
    made_up("ops", {"engram_gate/": {"nnkit": 600, "tile_kernels": 650}}).save(files[0])
    made_up("model", {"transformer_plain": {"nnkit": 2e5}, "transformer_mhc_stack": {"nnkit": 2.1e5}}).save(files[1])
    page.write_text(region("kernal"))
    with pytest.raises(ValueError, match="kernal"):
        report.update(page, stored, files)
    assert not stored.exists()

    page.write_text(f"before\n{region('host')}between\n{region('model')}after\n")
    report.update(page, stored, files)
    text = page.read_text()
    assert text.startswith("before\n") and "-->\nbetween\n<!--" in text and text.endswith("-->\nafter\n")
    assert "stale" not in text and "210 (1.05×)" in text and len(Results.load(stored).workloads) == 3
    assert (tmp_path / "performance.png").read_bytes().startswith(b"\x89PNG")


def test_the_page_is_that_of_the_stored_results(tmp_path):
    page, stored = (tmp_path / path.name for path in (report.PAGE, results.STORED))
    shutil.copy(report.PAGE, page)
    shutil.copy(results.STORED, stored)
    report.update(page, stored, [])
    assert page.read_bytes() == report.PAGE.read_bytes() and stored.read_bytes() == results.STORED.read_bytes()
