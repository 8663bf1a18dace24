"""Engram's gate: worked values, the cusp at z = 0, what is saved, and the kernels' accuracy."""

import math
from dataclasses import replace

import pytest
import torch

import nnkit
from nnkit import functional, ops
from nnkit._diagnose.cases.engram import statistics
from nnkit.ops.engram.gate import gate_backward
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import (
    assert_matches_definition,
    assert_same_bits,
    dissimilarity,
    in_float64,
    leaves,
    prepare,
    run,
    upstream,
)

CASE = CASES["engram_gate"]


def with_score(z, device):
    """One stream of width 4 whose score is exactly z, and a value of ones."""
    ones = torch.ones(1, 4, device=device)
    return {"x": ones, "kv": torch.ones(8, device=device), "weight_hidden": ones * z / 2, "weight_embed": ones}


@pytest.mark.parametrize(("z", "logit"), [(4.0, 2.0), (-9.0, -3.0), (0.0, 0.0), (1e-9, 1e-3), (-1e-9, -1e-3)])
@pytest.mark.tilelang
def test_worked_values(z, logit, backend, device):
    out = ops.engram_gate(**with_score(z, device))
    torch.testing.assert_close(out, torch.full_like(out, 1 + 1 / (1 + math.exp(-logit))), rtol=0, atol=3e-7)


@pytest.mark.parametrize("z", [0.0, 5e-7, -5e-7, 2e-6, -1e-4, 5e-3])
@pytest.mark.tilelang
def test_gradients_near_the_cusp(z, backend, device):
    result = assert_matches_definition(replace(CASE, steady=None), with_score(z, device))
    assert result.grads[2].any() == (abs(z) > 1e-6)


def test_the_definition_passes_gradcheck():
    arguments = prepare(CASE, in_float64(CASE.inputs(Maker((3,), torch.float32, "cpu"), 2, 5)))
    assert torch.autograd.gradcheck(functional.engram_gate, leaves(CASE, arguments))


@pytest.mark.tilelang(narrow=True)
def test_zero_rows_stay_finite(backend, device):
    arguments = CASE.inputs(Maker((3,), torch.bfloat16, device), 4, 16)
    arguments["x"][0], arguments["kv"][1] = 0, 0
    assert all(tensor.isfinite().all() for tensor in run(replace(CASE, steady=None), CASE.op, arguments).tensors)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.tilelang(narrow=True)
def test_a_masked_tokens_kv_is_harmless(poison, backend, device):
    case, arguments = replace(CASE, steady=None), CASE.inputs(Maker((5,), torch.bfloat16, device), 4, 16)
    arguments["mask"] = torch.tensor([True, False, True, True, False], device=device)
    expected = run(case, case.op, arguments)
    arguments["kv"][~arguments["mask"]] = poison
    assert_same_bits(run(case, case.op, arguments).tensors, expected.tensors)


@pytest.mark.tilelang(narrow=True)
def test_keys_may_have_another_dtype_than_the_streams(backend, device):
    arguments = CASE.inputs(Maker((5,), torch.float32, device), 4, 40)
    assert_matches_definition(CASE, arguments | {"kv": arguments["kv"].bfloat16()})


def test_only_statistics_are_saved_and_only_for_gradients(triton_backend, device):
    gate = nnkit.EngramGate(16, device=device)
    x, kv = torch.randn(3, 4, 16, device=device), torch.randn(3, 80, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gate(x, kv)
        inputs = {tensor.data_ptr() for tensor in (x, kv, *gate.parameters())}
        assert [tensor.shape for tensor in saved if tensor.data_ptr() not in inputs] == [(3, 4, 4)]
        saved.clear()
        gate.requires_grad_(False)(x, kv)
    assert not saved


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2048, 2560, 3072, 4096, 6144, 7168])
def test_accuracy_at_model_widths(width, triton_backend, device, record_property):
    arguments = prepare(CASE, CASE.inputs(Maker((2001,), torch.bfloat16, device), 4, width, weight_dtype=torch.float32))
    expected = functional.engram_gate(**arguments)
    forward = dissimilarity(ops.engram_gate(**arguments), expected)

    [grad], inputs = upstream([expected]), leaves(CASE, arguments)
    stats = torch.stack(statistics(arguments, torch.float32), -1)
    grads = gate_backward("triton", grad, *inputs, None, stats, 1e-6)
    backward = max(map(dissimilarity, grads, torch.autograd.grad(expected, inputs, grad)))
    record_property("dissimilarity", (forward, backward))
    assert forward < 2e-10 and backward < 1e-8
