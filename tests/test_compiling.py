"""A cold start: rehearsals name the kernels to come, and those compile side by side without changing any result."""

import collections
import contextlib
import json
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

triton = pytest.importorskip("triton")

import nnkit  # noqa: E402
from nnkit import _rehearsal, backend  # noqa: E402
from nnkit._rehearsal import foreseen  # noqa: E402
from nnkit.kernels.triton import compiling  # noqa: E402
from tests.harness import assert_same_bits  # noqa: E402
from tests.test_backend import run_python  # noqa: E402


def rehearse(function, *arguments):
    with foreseen(function, *arguments):
        (call,) = _rehearsal.take_calls()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_rehearsal.rehearse, call).result()


def test_a_rehearsal_has_the_calls_layouts_and_nothing_of_its_own():
    pair, seen = collections.namedtuple("Pair", "tensor number"), []
    x, sublayer = torch.zeros(9, 8)[1:, 1::2], mock.Mock()

    def function(x, listed, sublayer, generator):
        y = sublayer(x.add_(1))
        seen.extend([y.device.type, y.shape, y.stride(), y.storage_offset(), listed[0].tensor.is_meta, generator])
        seen.append(backend.select("mhc_expand", [y]))

    rehearse(function, x, [pair(x, 1)], sublayer, torch.Generator())
    assert seen == ["meta", (8, 4), (8, 2), 9, True, None, "triton"]
    assert not x.any() and not sublayer.called and backend.select("mhc_expand", [x.to("meta")]) == "eager"


@pytest.mark.parametrize("hidden", [{"x": torch.zeros(1)}, torch.eye(2).to_sparse()], ids=["dict", "sparse"])
def test_no_rehearsal_gets_what_has_no_stand_in(hidden):
    rehearse(function := mock.Mock(), hidden)
    assert not function.called


@pytest.mark.parametrize("has_grad", [True, False])
def test_a_rehearsal_goes_on_to_backward_past_the_callers_hooks(has_grad):
    x, grads, pack = torch.ones(3, requires_grad=True), [], mock.Mock()

    def function(x):
        x.register_hook(grads.append)
        return [x.sin(), None]

    with torch.set_grad_enabled(has_grad), torch.autograd.graph.saved_tensors_hooks(pack, pack):
        rehearse(function, x)
    assert [grad.is_meta for grad in grads] == [True] * has_grad and x.grad is None and not pack.called


def test_anomaly_detection_blames_no_rehearsal():
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        rehearse(torch.sin, torch.ones(3, requires_grad=True))
    assert not caught


def test_an_optimizers_rehearsals_name_its_kernels_and_change_nothing(triton_backend, device, monkeypatch):
    def stepped():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 16)).to(device, torch.bfloat16)
        optimizer = nnkit.HybridOptimizer(model, 0.01)
        model(torch.arange(9, device=device)).sum().backward()
        optimizer.step()
        return [*model.parameters(), *(each for state in optimizer.state.values() for each in state.values())]

    def at_once(function, *arguments):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_rehearsal.rehearse, _rehearsal.Call(function, arguments, False, None)).result()
        return contextlib.nullcontext()

    expected, named = stepped(), set()
    monkeypatch.setattr("nnkit.kernels.triton.launch.note_launch", lambda kernel, *_, **__: named.add(kernel.__name__))
    for module in ("_matrix_steps", "_table_steps"):
        monkeypatch.setattr(f"nnkit.optim.{module}.foreseen", at_once)
    assert_same_bits(stepped(), expected)
    # The last kernel of each, which a rehearsal that failed would not reach.
    assert {"_muon_descend", "_finalize"} <= named


def test_calls_are_taken_once_and_innermost_first():
    with foreseen(min), foreseen(max):
        assert [call.function for call in _rehearsal.take_calls()] == [max, min]
        with pytest.raises(KeyError), foreseen(sum):
            raise KeyError
        assert not _rehearsal.take_calls()


@pytest.fixture
def compiler():
    """Kernels are names. `built` lists each that was not `on_disk`, and whether a launch compiled it for itself."""
    state, main = SimpleNamespace(built=[], on_disk=set()), threading.current_thread()

    def compile(source, **settings):
        if source.hash() not in state.on_disk:
            source.make_ir()
        return source.hash()

    class Source:
        signature = {}  # noqa: RUF012

        def __init__(self, name):
            self.hash = lambda: name

        def make_ir(self):
            with warnings.catch_warnings(action="ignore"):
                time.sleep(0.01)
            state.built.append((self.hash(), threading.current_thread() is main))
            if self.hash() == "faulty":
                raise SyntaxError

    def run(name, **_):
        return compiling._compile(Source(name), target=SimpleNamespace(backend="none"), options={"debug": False})

    def launcher(*names):
        for name in names:
            compiling.note_launch(SimpleNamespace(run=run), (1,), name)

    def launch(*names, later=()):
        with foreseen(launcher, *names, *later):
            return [run(name) for name in names]

    state.launch = launch
    with mock.patch.object(triton, "compile", compile), mock.patch.dict(compiling._kernels, clear=True):
        yield state
        compiling._finish_jobs()


def test_each_kernel_is_compiled_once_and_only_the_first_by_its_launch(compiler):
    assert compiler.launch("a", "b", "c") == ["a", "b", "c"]
    assert sorted(compiler.built) == [("a", True), ("b", False), ("c", False)] and not compiling._kernels


def test_no_first_stage_outlasts_the_launch_or_leaves_its_warning_filters(compiler):
    before = list(warnings.filters)
    compiler.launch("a", later="bcd")
    assert [name for name, _ in compiler.built] == list("abcd") and warnings.filters == before


def test_a_kernel_on_disk_starts_no_rehearsal(compiler):
    compiler.on_disk.add("a")
    compiler.launch("a", "b")
    assert compiler.built[0] == ("b", True)


def test_a_kernel_that_does_not_compile_raises_at_its_launch(compiler):
    with pytest.raises(SyntaxError):
        compiler.launch("a", "faulty")
    assert compiler.built == [("a", True), ("faulty", False), ("faulty", True)] and not compiling._kernels


def test_launches_compile_for_themselves_where_no_thread_starts(compiler):
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        assert compiler.launch("a", "b") == ["a", "b"]
    assert compiler.built == [("a", True), ("b", True)]


LISTEN = """
import json, threading, torch, triton, nnkit
from nnkit.kernels.triton import compiling
built = []
def listen(src, cache_hit, **_):
    built.append([src.name, threading.current_thread().name.startswith("nnkit")])
triton.knobs.compilation.listener = listen
"""


def test_an_ops_backward_compiles_beside_its_forward(tmp_path):
    code = """
from tests.ahead_of_time import compile_instead_of_launching
compile_instead_of_launching("sm_90")
out = nnkit.ops.silu_and_mul(torch.empty(3, 64, device="meta", requires_grad=True))
out.sum().backward()
print(json.dumps(sorted(built)))
"""
    done = run_python(LISTEN + code, TRITON_CACHE_DIR=str(tmp_path))
    assert json.loads(done.stdout or "0") == [["_silu_and_mul", False], ["_silu_and_mul_backward", True]], done.stderr


@pytest.mark.gpu
def test_a_cold_start_guesses_right_and_gives_a_warm_ones_bits(tmp_path):
    code = """
torch.manual_seed(0)
block = nnkit.MHCBlock(nnkit.MoE(128, 128, 4, 2), 128).cuda()
optimizer = nnkit.HybridOptimizer(block, 1e-2)
with torch.autocast("cuda", torch.bfloat16):
    out = block(torch.randn(300, 4, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True))
out.float().square().sum().backward()
optimizer.step()
sums = [each.double().sum().item() for each in (out, *block.parameters())]
print(json.dumps([sums, sum(ahead for _, ahead in built) / len(built), len(compiling._kernels)]))
"""
    runs = [run_python(LISTEN + code, TRITON_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert all(run.returncode == 0 for run in runs), [run.stderr for run in runs]
    (cold, cold_share, unused), (warm, warm_share, _) = (json.loads(run.stdout) for run in runs)
    assert cold == warm and cold_share > 0.3 and warm_share == 0 and unused == 0
