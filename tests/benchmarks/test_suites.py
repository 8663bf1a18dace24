"""The benchmark pipeline at tiny sizes. Nothing here judges speed."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import report, suites, tables
from benchmarks.command import select_jobs
from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Activity, busy_times
from benchmarks.process import Process
from benchmarks.schedule import assign
from benchmarks.workload import FORWARD, STEP, TRAINING
from tests.cases import CASES

ROOT = Path(__file__).parents[2]


def command(module, *arguments):
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )


def jobs(only=None, contenders=tuple(CONTENDERS)):
    return select_jobs("ops", argparse.Namespace(only=only, contenders=contenders, tokens=None, width=None))


def built(suite, tokens=2):
    return [each for each in suites.workloads(suite, tokens, 32).values() if each.build]


@pytest.fixture
def page(tmp_path):
    return Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))


def test_a_run_reaches_the_page(device, tmp_path, page):
    on_gpu, out = device.type == "cuda", tmp_path / "run.json"
    only = ["engram_gate", "sinkhorn_step", *(["mhc_block/1x.*graph"] if on_gpu else [])]
    contenders = ["nnkit", "eager", *(["compile"] if on_gpu else [])]
    sizes = ["--device", device.type, "--tokens", 8, "--width", 64]
    done = command("benchmarks", *sizes, "--only", *only, "--contenders", *contenders, "--out", out)
    assert done.returncode == 0 and "FAILED" not in done.stdout, done.stderr + out.read_text()

    run = json.loads(out.read_text())
    assert str(out) not in run["command"] and run["copy_bytes_per_s"] > 0
    assert len(run["workloads"]) == 3 + on_gpu
    assert all(result["elapsed_us"] > 0 for each in run["workloads"].values() for result in each["results"].values())
    gate = run["workloads"]["engram_gate/8x4x64/bfloat16/forward+backward"]
    assert sorted(gate["results"]) == sorted(contenders) and gate["floor_bytes"] == 35 * 8 * 64 * 2
    if on_gpu:
        for result in gate["results"].values():
            assert result["kernel_us"] > 0 and result["peak_bytes"] > result["held_bytes"] >= 8 * 4 * 64 * 2
        assert any("gate" in name for name, _ in gate["results"]["nnkit"]["kernels"])

    assert command("benchmarks.report", out, "--page", page).returncode == 0
    assert "| engram_gate | 8×4×64 | forward+backward |" in page.read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_without_a_gpu_the_error_is_one_line():
    done = command("benchmarks")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "needs a CUDA device" in done.stderr


def test_every_shape_is_a_workload_and_headlines_come_first():
    workloads = list(suites.workloads("ops").values())
    for case in CASES.values():
        own = [each for each in workloads if each.name == case.name and not (each.decoding or each.build)]
        shapes = () if case.name in suites.IN_GRIDS else case.shapes
        assert len(own) == sum(shape.tokens > 32 for shape in shapes) * (2 if case.differentiable else 1)
    names = list(dict.fromkeys(each.name for each in workloads))
    assert names[:6] == ["mhc_block", *suites.STACKS, "engram_gate", "sinkhorn_update"]


@pytest.mark.parametrize(
    "workload",
    [each for suite in ("ops", "model") for each in built(suite) if each.mode == TRAINING],
    ids=lambda workload: workload.name,
)
def test_networks_run_backward_to_their_input(workload):
    grads = workload.build(workload, torch.device("cpu"))()
    assert grads[0].shape[-1] == 32 and grads[0].isfinite().all() and grads[0].any()


@pytest.mark.parametrize(
    "workload",
    [each for suite in ("ops", "engram") for each in built(suite, 40) if each.mode in (FORWARD, STEP)],
    ids=lambda workload: f"{workload.name}-{workload.mode}",
)
def test_the_steps_on_large_tables_run(workload, device):
    outputs = workload.build(workload, device)()
    assert len(outputs) == (workload.mode == FORWARD and not workload.name.startswith("step_"))
    assert all(output.isfinite().all() and output.any() for output in outputs)


def test_a_stack_brings_its_baseline_which_a_peer_tunes_once():
    chosen = jobs(["mhc_stack.*7168"], ["nnkit", "transformer_engine"])
    theirs = [job.workload for job in chosen if job.contender == "transformer_engine"]
    assert [(each.name, each.shape, each.mode) for each in theirs] == [("mhc_block", "8192x4x7168", TRAINING)]
    assert len({place for place in assign(jobs(), cores=16) if place[0] == "transformer_engine"}) == 1


def test_kernel_time_leaves_out_flushes_gaps_and_overlap():
    flush = "vectorized_elementwise_kernel<2, FillFunctor<c10::complex<float> > >"
    spans = [(0, 5, "stray"), (10, 20, flush), (21, 25, "a"), (23, 30, "b"), (40, 41, "a"), (50, 60, flush)]
    spans += [(61, 63, "FillFunctor<float>"), (70, 80, flush)]
    assert busy_times(Activity(*span) for span in reversed(spans)) == [{"a": 5, "b": 5}, {"FillFunctor<float>": 2}]


UNRELIABLE_WORKER = """
import json, os, sys, time
for line in sys.stdin:
    action, _ = json.loads(line)
    if action == "crash":
        sys.exit("last words")
    time.sleep(600 * (action == "hang"))
    print(json.dumps({"usable": action != "fault", "pid": os.getpid()}), flush=True)
"""


def test_a_lost_worker_is_an_error_and_is_replaced():
    process = Process([sys.executable, "-c", UNRELIABLE_WORKER])
    try:
        first = process.ask("work", None, 60)
        assert process.ask("fault", None, 60) == first != process.ask("work", None, 60)
        assert "last words" in process.ask("crash", None, 60)["traceback"]
        assert "no answer" in process.ask("hang", None, 0.2)["error"]
        assert "pid" in process.ask("work", None, 60)
    finally:
        process.stop()


def made_up_run(suite, times):
    """`times` maps the start of a workload's key to each contender's µs, or to None for a failure."""
    workloads = {}
    for start, spent in times.items():
        key, workload = next(item for item in suites.workloads(suite).items() if item[0].startswith(start))
        results = {name: {"kernel_us": us, "elapsed_us": us} if us else {"error": "lost"} for name, us in spent.items()}
        workloads[key] = workload.record() | {"results": results}
    setup = {"card": "card", "versions": {}, "command": "command", "date": "date", "copy_bytes_per_s": 3e12}
    return setup | {"suite": suite, "workloads": workloads}


def test_ratios_stay_within_a_run():
    block = {"nnkit": 1000, "transformer_engine": 1800, "compile": None}
    first = made_up_run("ops", {"mhc_block/": block, "mhc_stack/": {"nnkit": 900}})
    second = made_up_run("ops", {"mhc_stack/": {"nnkit": 600}})
    assert tables.times([first, second], "kernel_us").splitlines()[2:] == [
        "| mhc_block | 8192×4×4096 | forward+backward | 828 | 83% | 1,000 | 1,800 (1.80×) | failed | 1 |",
        "| mhc_stack, per block | 8192×4×4096 | forward+backward |  |  | 900 | 1,800 (2.00×) | failed | 1 |",
        "| mhc_stack, per block | 8192×4×4096 | forward+backward |  |  | 600 |  |  | 2 |",
    ]


def test_the_report_rewrites_only_marked_regions(page):
    region = "<!-- benchmarks:{0} -->\nstale\n<!-- /benchmarks:{0} -->\n".format
    page.write_text(f"before\n{region('chart')}between\n{region('model')}after\n")
    ops = made_up_run("ops", {"engram_gate/": {"nnkit": 600, "tile_kernels": 650}})
    model = made_up_run("model", {"transformer_plain": {"nnkit": 2e5}, "transformer_mhc_stack": {"nnkit": 2.1e5}})
    report.rewrite(page, [ops, model])
    text = page.read_text()
    assert text.startswith("before\n") and "-->\nbetween\n<!--" in text and text.endswith("-->\nafter\n")
    assert "stale" not in text and "210 (+5.0%)" in text and "(performance.png)" in text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    page.write_text(region("kernal"))
    with pytest.raises(ValueError, match="kernal"):
        report.rewrite(page, [ops])
