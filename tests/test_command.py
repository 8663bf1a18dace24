"""`python -m nnkit` and its `check`."""

import importlib
import os
import re
import subprocess
import sys

import pytest
import torch

import nnkit
from nnkit import backend as selection
from nnkit._diagnose.case import TOKENS, Maker
from nnkit._diagnose.cases import CASES
from nnkit._diagnose.command import main
from nnkit.backend import IMPLEMENTED
from tests.test_backend import run_python


@pytest.fixture
def command(capsys):
    def run(*argv):
        with nnkit.use_backend("auto"):
            status = main([str(each) for each in argv])
        text = "".join(capsys.readouterr())
        assert text.isascii() and "Traceback" not in text
        return status, text

    return run


@pytest.fixture
def check(command, device):
    """Checks Triton's kernels for some ops. Returns the status, the text and each op's result."""
    pytest.importorskip("triton")

    def run(*ops):
        status, text = command("check", "--device", device, "--backend", "triton", "--size", "odd", "--ops", *ops)
        return status, text, dict(re.findall(r"^(\S+) +\w+ +odd +\S+ +\S+  (.*)", text, re.MULTILINE))

    return run


def choices(text):
    """Each op's backend and the reason."""
    groups = [" ".join(group.split()).rpartition(" ops ") for group in text.split("\n\n")[1:]]
    return {op: reason for reason, _, ops in groups for op in ops.split()}


def spoil(monkeypatch, launch, damage):
    """Has `damage` replace what a real kernel writes last, or with no file named, what an op returns."""
    file, _, name = launch.rpartition(".")
    owner = importlib.import_module(f"nnkit.kernels.triton.{file}") if file else nnkit.ops
    real = getattr(owner, name)

    def launcher(*arguments):
        real(*arguments)
        arguments[-1].copy_(damage(arguments[-1]))

    monkeypatch.setattr(owner, name, launcher if file else lambda **arguments: damage(real(**arguments)))


def last_element(change):
    def damage(result):
        result[-1, -1] = change(result[-1, -1])
        return result

    return damage


def last_unwritten(result):
    out = result.new_empty(result.shape)
    out.view(-1)[:-1] = result.view(-1)[:-1]
    return out


def crash(result):
    raise ValueError("no such\ninstruction: √" + "." * 9999)


def test_every_op_has_a_case_whose_sizes_its_definition_takes():
    assert {case.name for case in CASES.values()} == set(IMPLEMENTED) | set(nnkit.ops.__all__)
    for case in CASES.values():
        assert case.label in nnkit.ops.__all__ or case.label.partition(".")[0] in nnkit.__all__
        for size in TOKENS:
            case.definition(**case.inputs(Maker((2,), torch.float32, "cpu"), **getattr(case, size)))


@pytest.mark.parametrize("size", TOKENS)
def test_leaving_out_ill_conditioned_tokens_leaves_most(size):
    gate, router = CASES["engram_gate"], CASES["moe_topk_gate"]
    make = Maker((TOKENS["odd"],), torch.bfloat16, "cpu")
    assert gate.steady(gate.inputs(make, **getattr(gate, size))).float().mean() > 0.8
    assert router.inputs(make, **getattr(router, size))["mask"].float().mean() > 0.5


def test_the_report_gives_each_ops_backend_and_the_reason(command, device, monkeypatch):
    pytest.importorskip("triton")
    status, text = command("--device", "cpu")
    assert status == 0 and torch.__version__ in text
    assert choices(text) == {case.label: "eager auto is eager on a CPU" for case in CASES.values()}
    monkeypatch.setitem(IMPLEMENTED, "sample", ())
    found = choices(command("--device", device, "--backend", "triton")[1])
    assert found["mhc_post"].startswith("triton") and found["pack_int4"] == "eager no backend has a kernel"
    assert found["TopKSampler"] == "an error triton declines: there is no triton kernel"


def test_a_definition_is_reported_and_checked_as_one(command, device, tilelang_backend, monkeypatch):
    options = ("--device", device, "--backend", "tilelang")
    found = choices(command(*options)[1])
    assert found["silu_and_mul"].startswith("tilelang") and found["topk"].startswith("an error")
    for label in ("sparse_attention", "orthogonalize", "Engram.conv", "Router.expert_counts"):
        assert found[label].startswith("definition tilelang leaves these to torch")
    options = ("check", *options, "--size", "odd", "--ops", "indexer_topk", "topk")
    status, text = command(*options)
    assert status == 0 and re.search(r"^definition .*: indexer_topk\nno kernel +topk$", text, re.MULTILINE)
    assert text.endswith("  ok (definition)\n\n1 ok (definition)\n")
    spoil(monkeypatch, "indexer_topk", last_element(lambda index: index + 1))
    status, text = command(*options)
    assert status == 1 and "FAILED (definition): output 0" in text


def test_right_kernels_pass(check):
    status, text, results = check("gelu_*", "engram_hash", "pack_int4", "gelu_fast")
    assert (status, results) == (0, {"gelu_fast": "ok", "engram_hash": "ok"})
    assert re.search("no kernel +pack_int4", text) and text.endswith("\n2 ok\n")


@pytest.mark.parametrize(
    ("op", "launch", "damage", "said"),
    [
        ("gelu_fast", "activation.gelu_fast.gelu_fast_forward", lambda out: out * 1.02, "output 0"),
        ("gelu_fast", "activation.gelu_fast.gelu_fast_backward", lambda grad: grad * 1.02, "gradient of x"),
        ("gelu_fast", "activation.gelu_fast.gelu_fast_forward", last_element(lambda _: torch.nan), "output 0"),
        (
            "gelu_fast",
            "activation.gelu_fast.gelu_fast_forward",
            last_element(lambda value: value + 0.25),
            "output 0, largest",
        ),
        ("gelu_fast", "activation.gelu_fast.gelu_fast_backward", last_unwritten, "gradient of x"),
        ("gelu_fast", "gelu_fast", lambda out: out.half(), "output 0: expected"),
        ("gelu_fast", "activation.gelu_fast.gelu_fast_forward", crash, "crashed in ops/_kernel.py:"),
        ("topk_gate", "moe.topk_gate.topk_gate_forward", last_element(lambda index: index + 1), "output 0, unequal"),
        ("topk_gate", "moe.topk_gate.topk_gate_forward", last_unwritten, "output 0, unequal"),
        ("quantize", "quantize", lambda out: (last_element(lambda code: code ^ 4)(out[0]), out[1]), "data"),
    ],
    ids=["value", "gradient", "nan", "tail", "unwritten", "dtype", "exception", "index", "unwritten-index", "code"],
)
def test_a_wrong_kernel_fails_and_the_run_goes_on(check, monkeypatch, op, launch, damage, said):
    spoil(monkeypatch, launch, damage)
    status, text, results = check(op, "normalize_weight")
    assert status == 1 and results[op].startswith(f"FAILED: {said}") and results["normalize_weight"] == "ok"
    assert len(results[op]) < 600 and text.endswith("\n1 FAILED, 1 ok\n")


def test_a_declined_op_neither_passes_nor_fails(check, monkeypatch):
    monkeypatch.setattr("nnkit.ops.mhc.expand.stream_limit", lambda *sizes: "too wide: by far")
    status, _, results = check("mhc_expand", "normalize_weight")
    assert (status, results) == (0, {"mhc_expand": "declined: too wide: by far", "normalize_weight": "ok"})
    assert check("mhc_expand")[0] == check("pack_int4")[0] == 2


def test_a_dead_device_is_not_blamed_on_later_ops(check, monkeypatch):
    def kill(result):
        monkeypatch.setattr(torch, "ones", lambda *_, **__: crash(None))
        crash(result)

    spoil(monkeypatch, "moe.topk_gate.topk_gate_forward", kill)
    status, text, results = check("topk_gate", "normalize_weight", "sample")
    assert (status, list(results)) == (1, ["topk_gate"])
    assert "again with --ops normalize_weight TopKSampler\n" in text and text.endswith("1 FAILED, 2 not run\n")


@pytest.mark.gpu
def test_a_real_fault_ends_the_run():
    code = """
import sys, torch, nnkit
from nnkit._diagnose.command import main
nnkit.ops.gelu_fast = lambda x: torch._assert_async(x.new_zeros(())) or x * 2
sys.exit(main("check --backend eager --ops gelu_fast topk".split()))
"""
    result = run_python(code)
    assert result.returncode == 1 and "1 FAILED, 3 not run" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", "npu"])
def test_a_bad_device_is_refused_after_the_versions(command, name):
    status, text = command("check", "--device", name)
    assert status == 2 and f"--device: cannot use {name}: " in text and torch.__version__ in text


@pytest.mark.parametrize("argv", ["check --ops mhc", "check --dtype float64", "--backend cuda", "verify"])
def test_usage_errors(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv.split())


def test_options_may_stand_before_check(command):
    status, text = command("--device", "cpu", "--backend", "eager", "check", "--ops", "gelu_fast", "--size", "odd")
    assert status == 0 and re.search("checking +eager", text)


def test_a_cpu_without_kernels_says_what_to_do(command, monkeypatch):
    monkeypatch.setattr(selection, "why_not_on", lambda backend, *_: f"install {backend}")
    status, text = command("check", "--device", "cpu")
    assert status == 2 and "install tilelang" in text and "install triton" in text


def test_a_broken_package_is_named(command, monkeypatch):
    monkeypatch.setattr(selection, "why_not_on", lambda *_: importlib.import_module("libcuda"))
    status, text = command("--device", "cpu", "--backend", "triton")
    assert status == 0 and "triton is broken: ModuleNotFoundError" in choices(text)["topk"]
    status, text = command("check", "--device", "cpu", "--backend", "triton")
    assert status == 2 and "it does not load: ModuleNotFoundError" in text


def run_module(*options, **variables):
    command = [sys.executable, *options, "-m", "nnkit", "--device", "cpu"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def test_the_command_imports_no_optional_package_and_no_test_tool():
    result = run_module("-X", "importtime", NNKIT_BACKEND="auto")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "NNKIT_BACKEND=auto" in result.stdout and "torch" in imported
    assert not imported & {"triton", "tilelang", "torch_npu", "transformers", "tests", "pytest", "hypothesis"}


def test_a_wrong_backend_variable_is_named():
    result = run_module(NNKIT_BACKEND="fast")
    assert result.returncode != 0 and "ValueError: NNKIT_BACKEND: expected" in result.stderr.splitlines()[-1]
