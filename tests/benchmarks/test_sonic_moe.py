"""SonicMoE's adapter, on a stand-in with its signatures: the layouts that it hands over, and when it tunes."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from benchmarks import sonic_moe
from benchmarks.sonic_moe import TILINGS
from tests.cases import CASES
from tests.cases.case import Maker

CASE = CASES["moe_experts"]
BROKEN, FASTEST, NOT_OFFERED = TILINGS[1:4]


def config(tiling):
    tile = SimpleNamespace(**dict(zip(("tile_m", "tile_n", "pingpong", "cluster_m"), tiling, strict=True)))
    tile.swap_ab = False
    return SimpleNamespace(kwargs={"config": tile}, all_kwargs=lambda: {"tiling": tiling})


@pytest.fixture
def peer(monkeypatch):
    """What it records: the tilings that `ran`, and those that were `timed`."""
    seen = SimpleNamespace(ran=[], timed=[])

    class Autotuner:
        arg_names, keys = ("rows", "matrices"), ("dynamic_scheduler",)

        def prune_configs(self, kwargs):
            return [config(tiling) for tiling in TILINGS if tiling != NOT_OFFERED]

        def fn(self, rows, matrices, tiling):
            if tiling == BROKEN:
                raise RuntimeError("too much shared memory")
            seen.ran.append(tiling)
            return torch.einsum("ri,oir->ro", rows, matrices)

    class EpiMod:
        def __init__(self):
            self._call_cache = {}

    def sort(indices, experts, loads, offsets, gather, scatter, reverse):
        assert indices.dtype == torch.int32
        offsets.copy_(F.pad(indices.flatten().bincount(minlength=experts).cumsum(0), (1, 0)))
        scatter.copy_(indices.flatten().argsort())
        gather.copy_(scatter // indices.shape[1])
        reverse.copy_(scatter.argsort())

    def up(x, w1, b1, offsets, slots, top_k, gather, scatter, reverse, starts, ragged, activation, inference, concat):
        assert w1.stride() == (w1.shape[1], 1, w1[..., 0].numel()) and not (b1 or ragged or inference or concat)
        pre = tuner(x[gather], w1.repeat_interleave(offsets.diff(), 2))
        return activation(pre[:, ::2]) * pre[:, 1::2], pre

    def down(hidden, pre, w2, b2, scores, offsets, tokens, top_k, gather, scatter, reverse, starts, ragged, activation):
        rows = torch.einsum("ri,oir->ro", hidden, w2.repeat_interleave(offsets.diff(), 2))
        return (rows[reverse].view(tokens, top_k, -1) * scores.unsqueeze(-1)).sum(1)

    def do_bench(product, **_):
        product()
        seen.timed.append(seen.ran[-1])
        return 1 + (seen.ran[-1] != FASTEST)

    tuner, seen.epilogue, seen.sums = Autotuner(), EpiMod(), SimpleNamespace(configs=[], cache={})
    functional = SimpleNamespace(
        ActivationType=SimpleNamespace(SWIGLU=F.silu),
        TC_topk_router_metadata_triton=sort,
        _UpProjection=SimpleNamespace(apply=up),
        _DownProjection=SimpleNamespace(apply=down),
    )
    modules = {
        "quack.autotuner": {"Autotuner": Autotuner},
        "quack.epilogue.frontend": {"EpiMod": EpiMod},
        "sonicmoe": {"functional": functional},
        "sonicmoe.functional.reduction_over_k_gather": {"token_gather_sum_kernel": seen.sums},
        "triton.testing": {"do_bench": do_bench},
    }
    for name, names in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**names))
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    monkeypatch.setattr(sonic_moe, "_start_compilers", lambda: ([], 0.0))
    return seen


def inputs():
    torch.manual_seed(0)
    return CASE.inputs(Maker((9,), torch.float32, "cpu"), 16, 4, 3, 2, load="skewed")


def test_it_computes_the_experts(peer):
    arguments = inputs()
    step = sonic_moe.step(arguments, training=True)
    torch.testing.assert_close(step.forward()[0], CASE.definition(**arguments))
    assert [grad.shape for grad in step()] == [(9, 16), (8, 16, 3), (16, 4, 3), (9, 2)]


def test_only_a_timed_job_chooses_a_tiling(peer):
    with sonic_moe.compiling():
        sonic_moe.step(inputs(), training=True)()
    assert set(peer.ran) == {TILINGS[0]} and not peer.timed

    peer.epilogue._call_cache["a launch"] = peer.sums.cache["a choice"] = TILINGS[0]
    sonic_moe.step(inputs(), training=True)()
    assert not peer.epilogue._call_cache and not peer.sums.cache
    assert peer.timed == [each for each in TILINGS if each not in (BROKEN, NOT_OFFERED)] and peer.ran[-1] == FASTEST


@pytest.mark.parametrize(("tiling", "used"), [(FASTEST, FASTEST), (BROKEN, TILINGS[0]), (NOT_OFFERED, TILINGS[0])])
def test_a_compiler_goes_on_past_a_product_that_refuses_its_tiling(tiling, used, peer, monkeypatch):
    monkeypatch.setattr(sonic_moe, "_compiled_tiling", TILINGS.index(tiling))
    sonic_moe.step(inputs(), training=True)()
    assert set(peer.ran) == {used}


def test_no_compiler_outlasts_compiling(monkeypatch):
    late = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    monkeypatch.setattr(sonic_moe, "_start_compilers", lambda: ([late], time.monotonic() - 1))
    with sonic_moe.compiling():
        assert late.poll() is None
    assert late.returncode
