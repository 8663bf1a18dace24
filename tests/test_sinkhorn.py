"""The Sinkhorn-momentum step against its direct form, and the primitives' accuracy at full size."""

import pytest
import torch

from nnkit import functional, ops
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_same_bits, dissimilarity, run
from tests.test_backend import run_python


def direct_form(direction, steps, tau=1e-3, eps=1e-20):
    """√width·U as the report states it: mask, then normalise the rows and the columns in turn."""
    norms = direction.norm(dim=1, keepdim=True)
    balanced = direction * (norms > tau * norms.mean())
    for step in range(steps):
        balanced = balanced / (balanced.norm(dim=1 - step % 2, keepdim=True) + eps)
    return direction.shape[1] ** 0.5 * balanced


def balanced(direction, **settings):
    weight = torch.zeros_like(direction)
    ops.sinkhorn_update(weight, direction, torch.zeros_like(direction), 1.0, momentum=0.0, gamma=1.0, **settings)
    return -weight


@pytest.mark.tilelang
def test_worked_values(backend, device):
    direction = torch.tensor([[1, 2], [3, -4], [0, 1e-5], [-2, 1]], device=device)
    expected = torch.tensor([[0.6974, 1.2303], [0.9160, -1.0774], [0, 0], [-1.2939, 0.5707]], device=device)
    torch.testing.assert_close(balanced(direction), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("steps", [1, 3, 11])
@pytest.mark.parametrize("size", [1e-8, 1.0, 1e8])
@pytest.mark.tilelang
def test_equals_the_direct_form_with_zero_rows_and_columns(steps, size, backend, device):
    direction = size * torch.randn(90, 24, device=device) * torch.rand(90, 1, device=device)
    direction[::4], direction[:, 5] = 0, 0
    direction[1] *= 1e-5
    result = balanced(direction, steps=steps)
    torch.testing.assert_close(result.double(), direct_form(direction.double(), steps), rtol=0, atol=1e-5)
    assert not result[::4].any() and not result[1].any() and not result[:, 5].any()


@pytest.mark.tilelang
def test_an_all_zero_gradient_moves_nothing(backend, device):
    assert not balanced(torch.zeros(5, 3, device=device)).any()


@pytest.mark.gpu
def test_a_gradient_that_is_not_finite_is_reported_on_a_gpu():
    code = """
import torch, nnkit
weight = torch.ones(4, 16, device="cuda")
nnkit.ops.sinkhorn_update(weight, weight / 0, torch.zeros_like(weight), 0.1, steps=1)
torch.cuda.synchronize()
"""
    done = run_python(code)
    assert done.returncode != 0 and "grad: expected finite rows" in done.stderr


@pytest.mark.tilelang(narrow=True)
def test_the_direction_comes_from_the_unrounded_momentum(backend, device):
    grad, buffer = torch.full((1, 1), 2**-10, device=device), torch.ones(1, 1, device=device, dtype=torch.bfloat16)
    assert ops.sinkhorn_momentum_update(grad, buffer, 0.5).item() == 0.25 + 2**-12 + 2**-11
    assert buffer.item() == 0.5


@pytest.mark.tilelang(narrow=True)
def test_finalize_in_place_and_into_another_dtype(backend, device):
    arguments = CASES["sinkhorn_finalize"].inputs(Maker((9,), torch.float32, device), width=40, masked=True)
    expected, narrow = ops.sinkhorn_finalize(**arguments), torch.empty(40, 9, device=device, dtype=torch.bfloat16).T
    assert ops.sinkhorn_finalize(**arguments, out=narrow) is narrow
    ops.sinkhorn_finalize(**arguments, out=arguments["matrix"])
    assert_same_bits([narrow, arguments["matrix"]], [expected.bfloat16(), expected])


@pytest.mark.tilelang(narrow=True)
def test_stochastic_rounding_is_unbiased_and_the_same_on_every_backend(backend, device):
    def updated(update, seed):
        weight, grad = torch.ones(64, 256, device=device, dtype=torch.bfloat16), torch.ones(64, 256, device=device)
        seed = torch.tensor(seed, device=device)
        # A quarter of bfloat16's spacing below 1.
        update(weight, grad, torch.zeros_like(grad), 2**-10, gamma=1.0, steps=1, rounding_seed=seed)
        return weight

    weight = updated(ops.sinkhorn_update, 2**40 + 5)
    assert set(weight.unique().tolist()) == {1 - 2**-8, 1}
    assert (weight < 1).float().mean().item() == pytest.approx(0.25, abs=0.015)
    assert_same_bits(weight, updated(functional.sinkhorn_update, 2**40 + 5))
    both_down = (weight < 1) & (updated(ops.sinkhorn_update, 2**40 + 6) < 1)
    assert both_down.float().mean().item() == pytest.approx(0.25**2, abs=0.01)


def worst_dissimilarity(name, rows, dtype, device, **sizes):
    case = CASES[name]
    arguments = case.inputs(Maker((rows,), dtype, device), **sizes)
    return max(map(dissimilarity, *(run(case, each, arguments).outputs for each in (case.op, case.definition))))


@pytest.mark.large
@pytest.mark.parametrize("name", ["sinkhorn_step", "sinkhorn_finalize"])
def test_accuracy_of_balancing(name, triton_backend, device, record_property):
    sizes = [(rows, width) for rows in (1001, 10001, 100001) for width in (256, 5120)]
    worst = max(worst_dissimilarity(name, rows, torch.float32, device, width=width) for rows, width in sizes)
    record_property("dissimilarity", worst)
    assert worst < 1e-10


@pytest.mark.large
def test_accuracy_of_momentum(triton_backend, device, record_property):
    dtypes = (torch.bfloat16, torch.float32)
    worst = max(
        worst_dissimilarity("sinkhorn_momentum_update", rows, dtype, device, width=width, momentum_dtype=momentum_dtype)
        for rows, width in [(1001, 5120), (2**21, 256)]
        for dtype in dtypes
        for momentum_dtype in dtypes
    )
    record_property("dissimilarity", worst)
    assert worst < 5e-8


@pytest.mark.large
def test_a_table_past_2_to_the_31_elements_takes_one_table_of_scratch(triton_backend, device):
    pattern, repeats = torch.randn(1024, 256, device=device).bfloat16(), 2**13 + 1
    grad = pattern.repeat(repeats, 1)
    weight, buffer = torch.zeros_like(grad), torch.zeros_like(grad)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    ops.sinkhorn_update(weight, grad, buffer, 1.0, gamma=1.0)
    # The direction in float32, and a few values per row.
    assert torch.cuda.max_memory_allocated() - held <= 4 * (256 + 8) * len(grad)
    # Repeating the rows scales every column alike, which leaves the balanced rows as they were.
    torch.testing.assert_close(-weight[-1024:], direct_form(pattern.double(), 11).bfloat16())
