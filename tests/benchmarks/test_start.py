"""The measures of the host's part: a cold start, and calls in a row."""

import os

import pytest
import torch

from benchmarks import measure, tables
from benchmarks.results import Results
from benchmarks.suites import start
from benchmarks.workload import FORWARD, Step
from tests.benchmarks.runs import workloads


@pytest.mark.parametrize("name", ["first_step", "first_token"])
def test_a_start_is_timed_with_empty_caches_and_then_with_the_same(name, monkeypatch, capsys):
    (workload,) = [each for each in workloads("start --device cpu").values() if each.name == name]
    caches = []

    def in_this_process(command, env):
        caches.append((env["TRITON_CACHE_DIR"], os.path.exists(env["TRITON_CACHE_DIR"])))
        os.makedirs(env["TRITON_CACHE_DIR"], exist_ok=True)
        start.main(*command[3:])
        return capsys.readouterr().out

    monkeypatch.setattr(start.subprocess, "check_output", in_this_process)
    cold, warm = workload.measure(workload, torch.device("cpu"), "nnkit")
    assert cold["cold_us"] > 0 and warm["warm_us"] > 0 and caches == [(caches[0][0], False), (caches[0][0], True)]

    found = Results()
    found.add(workload, "nnkit", {"cold_us": 12.34e6, "warm_us": 2e6, "run": found.begin("", "cpu")})
    assert tables.write(found, "start").endswith("| 12.3 | 2.0 |")


def decoding(name):
    listed = workloads("ops").values()
    return [each for each in listed if (each.name, each.mode) == (name, FORWARD) and each.details.get("decoding")]


@pytest.mark.parametrize("name", ["engram_hash", "moe_topk_gate", "mhc_block"])
def test_tile_kernels_is_timed_at_decoding_sizes(name):
    assert decoding(name) and all("tile_kernels" in each.contenders for each in decoding(name))


@pytest.mark.gpu
def test_calls_in_a_row_show_the_host_time_that_a_flush_hides(device):
    x = torch.ones(1, device=device)

    def slow_host():
        waited = 0.0
        while waited < 20:
            waited += measure.host_us(int)
        return x.clone()

    assert measure.time_step(decoding("engram_hash")[0], Step(slow_host), device)["in_a_row_us"] > 20
