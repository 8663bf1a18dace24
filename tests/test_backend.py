"""The choice of backend, and what is said about it."""

import importlib.metadata
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import nnkit
from nnkit import backend as selection
from nnkit import ops
from nnkit._requirements import why_not_tilelang
from tests.cases import CASES
from tests.harness import assert_same_bits, example, in_float64, run


def run_python(code, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | environment
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def is_fused(device):
    return "ExpandBackward" in repr(ops.mhc_expand(torch.ones(2, device=device, requires_grad=True)).grad_fn)


def test_auto_is_eager_on_a_cpu_and_fused_on_a_gpu(device):
    with nnkit.use_backend("auto"), warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert not is_fused("cpu") and nnkit.backend_for("cpu") == "eager"
        assert is_fused(device) == (device.type == "cuda")


def test_a_named_backend_is_the_one_that_runs(backend, device):
    assert is_fused(device) == (backend == "triton") and nnkit.backend_for(device) == backend


def test_the_setting_is_restored_after_an_error():
    before = nnkit.get_backend()
    with pytest.raises(ValueError, match=r"backend: expected one of .*, got 'cuda'"), nnkit.use_backend("eager"):
        nnkit.set_backend("cuda")
    assert nnkit.get_backend() == before


def test_auto_warns_once_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    with (
        nnkit.use_backend("auto"),
        pytest.warns(RuntimeWarning, match="eager backend: .*(got mps|not installed)") as caught,
    ):
        assert [nnkit.backend_for("mps") for _ in range(2)] == ["eager", "eager"]
    assert len(caught) == 1


@pytest.mark.gpu
def test_a_fallback_warns_and_compiles(device, monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    compiled = torch.compile(lambda x: ops.mhc_expand(x, 9), fullgraph=True, backend="aot_eager")
    with nnkit.use_backend("auto"), pytest.warns(RuntimeWarning, match="up to 8 streams"):
        assert compiled(torch.ones(2, device=device)).shape == (9, 2)


def test_a_compiled_graph_follows_the_setting(triton_backend, device):
    graphs = []
    compiled = torch.compile(lambda x: ops.mhc_expand(x), backend=lambda graph, _: graphs.append(graph) or graph)
    for name in ("triton", "eager"):
        with nnkit.use_backend(name):
            compiled(torch.ones(2, device=device))
    assert ["nnkit" in str(graph.graph) for graph in graphs] == [True, False]


def test_a_kernels_failure_is_not_caught(triton_backend, device, monkeypatch):
    monkeypatch.setattr("nnkit.kernels.triton.mhc.expand.row_tile", None)
    with pytest.raises(TypeError, match="not callable"):
        is_fused(device)


LEFT_TO_TORCH = [op for op, backends in selection.BY_DEFINITION.items() if "tilelang" in backends]


@pytest.mark.parametrize("op", LEFT_TO_TORCH)
def test_an_op_that_tilelang_leaves_to_torch_is_its_definition(op, tilelang_backend, device, monkeypatch):
    case = CASES[op]
    assert "tilelang" not in selection.IMPLEMENTED[op]
    # No kernel takes float64, nor bfloat16 on a CPU.
    for arguments in (example(case, device), in_float64(example(case, device))):
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert_same_bits(run(case, case.op, arguments).tensors, run(case, case.definition, arguments).tensors)
    monkeypatch.setattr(selection, "why_not_on", lambda *_: "TileLang is not installed")
    with pytest.raises(ValueError, match=f"cannot run {op}: TileLang is not installed"):
        case.op(**arguments)


def test_an_opted_in_npu_warns_only_of_the_ops_that_have_nothing(monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    monkeypatch.setattr(selection.setting, "npu_kernels", True)
    monkeypatch.setattr(selection, "why_not_on", lambda *_: None)
    on_npu = [SimpleNamespace(device=SimpleNamespace(type="npu", index=0), dtype=torch.bfloat16)]
    with nnkit.use_backend("auto"), pytest.warns(RuntimeWarning, match="runs topk on the slower") as caught:
        assert {selection.select(op, on_npu) for op in (*LEFT_TO_TORCH, "topk")} == {"eager"}
        assert {selection.select(op, on_npu) for op in ("moe_experts", "muon_update", "rotate")} == {"tilelang"}
    assert len(caught) == 1


def test_the_environment_sets_the_backend():
    pytest.importorskip("triton")
    code = "import torch, nnkit; nnkit.ops.mhc_expand(torch.ones(2))"
    assert "need TRITON_INTERPRET=1" in run_python(code, NNKIT_BACKEND="triton").stderr
    assert "NNKIT_BACKEND: expected one of" in run_python(code, NNKIT_BACKEND="fast").stderr


@pytest.mark.parametrize(
    ("version", "compiler", "reason"),
    [
        (None, "g++", "not installed"),
        ("0.1.9", "g++", "0.1.16, got 0.1.9"),
        ("0.1.16", "absent", "needs a C++ compiler"),
    ],
)
def test_tilelang_says_what_it_lacks(version, compiler, reason, monkeypatch):
    def installed(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    pytest.importorskip("tilelang")
    monkeypatch.setattr(importlib.metadata, "version", installed)
    monkeypatch.setattr("tilelang.contrib.cc.get_cplus_compiler", lambda: compiler)
    assert reason in why_not_tilelang.__wrapped__("cpu", None)
