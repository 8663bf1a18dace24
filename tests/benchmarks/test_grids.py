"""The suites of top-k and INT4 at tiny sizes. Nothing here judges speed."""

import argparse
import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

import nnkit
from benchmarks import measure, report, suites, worker
from benchmarks.command import select_jobs
from benchmarks.contenders import CONTENDERS
from benchmarks.grids import int4_tables, topk, topk_tables
from benchmarks.schedule import assign
from benchmarks.workload import FORWARD, GRAPH, Step, Workload
from tests.benchmarks.test_suites import command, made_up_run

pytest.importorskip("triton")


def all_jobs(suite):
    return select_jobs(suite, argparse.Namespace(only=None, contenders=tuple(CONTENDERS), tokens=None, width=None))


def small(suite, *names, tokens=3):
    chosen = [each for each in suites.workloads(suite, tokens, 64).values() if each.name.startswith(names)]
    return pytest.mark.parametrize("workload", chosen, ids=lambda workload: workload.key)


def step_of(contender, workload, device):
    torch.manual_seed(0)
    # nnkit's contender sets the backend, as it has a process to itself.
    with nnkit.use_backend("auto"):
        step = CONTENDERS[contender].step(workload, device)
        return step, step()


@pytest.mark.parametrize(
    ("suite", "only", "peer", "region", "finding"),
    [
        ("topk", "topk_indexer", "torch_topk", "| 32 | 64 |", "Indexer against torch.topk, elapsed: geometric mean"),
        ("int4", "int4_gemm", "int_mm", "| 64×128 |", "against `torch._int_mm`: geometric mean"),
    ],
    ids=["topk", "int4"],
)
def test_a_run_reaches_the_page(suite, only, peer, region, finding, device, tmp_path):
    out, page = tmp_path / "run.json", tmp_path / "page.md"
    sizes = ["--device", device.type, "--tokens", 24, "--width", 64]
    done = command(f"benchmarks.{suite}", *sizes, "--only", only, "--contenders", "nnkit", peer, "--out", out)
    assert done.returncode == 0 and "FAILED" not in done.stdout, done.stderr + out.read_text()
    assert finding in done.stdout

    name = {"topk": "topk", "int4": "int4_gemm"}[suite]
    page.write_text(f"<!-- benchmarks:{name} -->\n<!-- /benchmarks:{name} -->\n")
    report.rewrite(page, [json.loads(out.read_text())])
    assert region in page.read_text() and finding in page.read_text()


def test_the_grids_hold_every_shape_with_its_peers_beside_it():
    jobs = all_jobs("topk") + all_jobs("int4")
    assert Counter((job.workload.name, job.contender) for job in jobs) == {
        ("topk_indexer", "nnkit"): 90,
        # Rows of 256 are shorter than k.
        ("topk_indexer", "torch_topk"): 80,
        **{
            (name, contender): count
            for name, count, peers in [
                ("topk_sorted", 5, ["torch_topk"]),
                ("sampler", 5, ["transformers"]),
                ("sampler_top_p", 2, ["transformers"]),
                ("topk_pattern", 12, ["torch_topk"]),
                ("topk_large_k", 1, ["torch_topk"]),
                ("topk_odd_length", 1, ["torch_topk"]),
                ("int4_gemm", 32, ["int_mm", "linear"]),
                ("int4_linear", 51, ["linear"]),
            ]
            for contender in ("nnkit", *peers)
        },
    }
    keys = [job.workload.key for job in jobs]
    assert keys == sorted(keys, key=keys.index)
    assert Counter(name for name, _ in set(assign(all_jobs("topk"), cores=16))) == {
        "nnkit": 8,
        "torch_topk": 1,
        "transformers": 1,
    }


def test_floors_are_one_read_and_the_output():
    floors = {key: each.floor_bytes for key, each in suites.workloads("topk").items()}
    assert floors["topk_indexer/256x1048576x1024/bfloat16/forward"] == 2**29 + 2**20
    assert floors["topk_sorted/6x129280x512/float32/forward"] == 6 * (4 * 129280 + 12 * 512)


def test_top_k_compiles_on_a_few_rows():
    workload, seen = suites.workloads("topk")["topk_indexer/4096x1048576x1024/bfloat16/forward"], []
    contender = replace(CONTENDERS["nnkit"], step=lambda each, device: Step(lambda: seen.append(each)))
    assert worker._perform("compile", contender, workload, torch.device("cpu")) == {}
    assert [(each.tokens, each.sizes) for each in seen] == [(6, workload.sizes)]


@small("topk", "topk")
def test_both_sides_select_the_same_values(workload, device):
    scores = topk.inputs(workload, device)["scores"]
    (_, ours), (_, (values, _)) = (step_of(name, workload, device) for name in ("nnkit", "torch_topk"))
    if workload.name == "topk_sorted":
        assert torch.equal(ours[0], values)
    else:
        assert [each.dtype for each in ours] == [torch.int32]
    assert torch.equal(scores.gather(1, ours[-1].long()).sort().values, values.sort().values)

    steps = scores.diff()
    never_falls_or_rises = {"equal": (True, True), "ascending": (True, False), "descending": (False, True)}
    expected = never_falls_or_rises.get(workload.sizes["pattern"], (False, False))
    assert ((steps >= 0).all(), (steps <= 0).all()) == expected


@pytest.mark.parametrize("contender", ["nnkit", "transformers"])
@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-6}], ids=str)
def test_each_setting_reaches_both_samplers(contender, setting, device):
    pytest.importorskip("transformers")
    workload = suites.workloads("topk", 3, 64)["sampler/3x64/float32/forward"]
    workload = replace(workload, details={"top_k": 32} | setting)
    _, (ids,) = step_of(contender, workload, device)
    assert torch.equal(ids, topk.inputs(workload, device)["scores"].argmax(-1))


@small("int4", "int4_gemm", tokens=24)
def test_all_three_products_agree(workload, device):
    (ours,), (int8,), (half,) = (step_of(name, workload, device)[1] for name in ("nnkit", "int_mm", "linear"))
    assert ours.any() and torch.equal(ours, int8)
    torch.testing.assert_close(half, ours.half())


@small("int4", "int4_linear")
def test_the_layers_agree_and_record_their_weights(workload, device):
    (ours, (y,)), (theirs, (exact,)) = (step_of(name, workload, device) for name in ("nnkit", "linear"))
    assert (y - exact).float().norm() < 0.15 * exact.float().norm()
    assert theirs.facts["weight_bytes"] == 64 * 128 * 2
    # 4 bits a weight, and 32 a group.
    bits = 4 + 32 / (workload.sizes["group_size"] or workload.sizes["k"])
    assert ours.facts["weight_bytes"] / theirs.facts["weight_bytes"] == pytest.approx(bits / 16, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.bfloat16])
def test_a_graph_that_misses_its_kernel_is_refused(dtype, device):
    x, out = torch.ones(8, dtype=dtype, device=device), torch.empty(8, dtype=dtype, device=device)
    workload = Workload("copy", GRAPH, 8, {})
    assert measure.measure(workload, Step(x.clone), device)["elapsed_us"] > 0
    outputs = iter([x, x, out.copy_(x)])
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        measure.measure(workload, Step(lambda: [x.clone(), next(outputs)]), device)


def test_a_shape_names_its_settings():
    sizes = {"width": 64, "fmt": "fp8", "limit": 10.0, "out": torch.float16, "bias": None, "on": True, "off": False}
    assert Workload("op", FORWARD, 8, sizes).shape == "8x64,fp8,limit=10,float16,on,off=False"


def test_tile_kernels_takes_swiglu_only_in_its_own_format():
    def runs(fmt, group_size):
        sizes = {"width": 8192, "group_size": group_size, "fmt": fmt}
        return CONTENDERS["tile_kernels"].runs(Workload("silu_and_mul_quant", FORWARD, 8, sizes))

    assert runs("fp8", 128) and not runs("fp8", 64) and not runs("mxfp4", 32)


def test_the_indexer_table_and_its_findings():
    times = {
        "topk_indexer/6x256x512/": {"nnkit": 3},
        "topk_indexer/6x131072x512/": {"nnkit": 30, "torch_topk": 60},
        "topk_indexer/256x131072x512/": {"nnkit": 50, "torch_topk": 400},
        "topk_indexer/512x131072x512/": {"nnkit": None, "torch_topk": 800},
    }
    run = made_up_run("topk", times)
    lines = topk_tables.regions([run])["topk"].splitlines()
    assert lines[:4] == [
        "| k | length | batch 6 | batch 256 | batch 512 |",
        "| --- | --- | --- | --- | --- |",
        "| 512 | 256 | 3.0 |  |  |",
        "| 512 | 131072 | 30.0 (2.00×) | 50.0 (8.00×) | failed |",
    ]
    assert [line.partition(": ")[2] for line in lines[5:8]] == [
        "geometric mean 4.00× over 2 of 3 shapes, least 2.00× at 6×131072×512.",
        "geometric mean 8.00× over 1 of 2 shapes, least 8.00× at 256×131072×512.",
        "geometric mean 45% over 1 of 2 shapes, least 45% at 256×131072×512.",
    ]
    assert [f"- {line}" for line in topk_tables.findings(run)] == lines[5:-1]

    again = made_up_run("topk", {"topk_indexer/6x131072x512/": {"nnkit": 10}})
    text = topk_tables.regions([run, again])["topk"]
    assert "| 512 | 131072 | 10.0 | 50.0 (8.00×) |" in text and text.endswith("From runs 1, 2.")


def test_the_int4_tables_and_their_findings():
    times = {
        "int4_gemm/256x4096x4096/": {"nnkit": 10, "int_mm": 10, "linear": 20},
        "int4_gemm/1024x4096x4096/": {"nnkit": 40, "int_mm": 160, "linear": None},
        "int4_linear/1x8192x8192/bfloat16/graph": {"nnkit": 20, "linear": 50},
        "int4_linear/1x8192x8192/bfloat16/forward": {"nnkit": 50, "linear": 50},
    }
    run = made_up_run("int4", times)
    results = run["workloads"]["int4_linear/1x8192x8192/bfloat16/graph"]["results"]
    results["nnkit"]["weight_bytes"], results["linear"]["weight_bytes"] = 2**25, 2**27
    regions = int4_tables.regions([run])
    assert "| 4096×4096 | 10.0 (1.00×, 2.00×) | 40.0 (4.00×, -) |" in regions["int4_gemm"]
    assert "_int_mm`: geometric mean 2.00× over 2 shapes" in regions["int4_gemm"]
    assert "TOPS: geometric mean 859 " in regions["int4_gemm"]
    assert "| 8192×8192 | per channel | 32.0 (25.0%) | 20.0 (2.50×) | 50.0 (1.00×) |" in regions["int4_linear"]
    assert "against bfloat16: geometric mean 2.50× over 1 shape," in regions["int4_linear"]
