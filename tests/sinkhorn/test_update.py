"""The Sinkhorn-momentum step against its direct form, and the primitives' accuracy at full size."""

import pytest
import torch

from nnkit import functional, ops
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_same_bits, dissimilarity, run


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


@pytest.mark.parametrize("width", [24, 300, 8200])
@pytest.mark.parametrize("gradient", [0.0, 1e-2, 1.0, 1e3])
def test_the_first_round_is_right_however_the_gradient_compares_with_the_momentum(width, gradient, backend, device):
    # The kernels guess the mask from the gradient. These rows lie on both sides of the mask, and of the guess.
    rows = 300 if width < 8200 else 6
    sizes = torch.logspace(0, -5, rows, device=device)[torch.randperm(rows)].unsqueeze(1)
    buffer, grad = torch.randn(2, rows, width, device=device) * sizes
    grad[::2], grad[1::2] = gradient * grad[::2], 0
    weight, direction = torch.zeros_like(grad), 0.25 * buffer.double() + 0.75 * grad.double()
    ops.sinkhorn_update(weight, grad, buffer, 1.0, momentum=0.5, gamma=1.0, steps=3)
    torch.testing.assert_close(-weight.double(), direct_form(direction, 3), rtol=0, atol=1e-5)


@pytest.mark.tilelang
@pytest.mark.parametrize("shape", [(), (0,), (5000,), (3, 0), (2, 3, 700)], ids=str)
def test_the_momentum_update_takes_any_shape(shape, backend, device):
    grad, buffer = torch.randn(shape, device=device), torch.randn(shape[::-1], device=device)
    buffer = buffer.permute(tuple(reversed(range(len(shape)))))
    momentum = 0.9 * buffer + 0.1 * grad
    direction = ops.sinkhorn_momentum_update(grad, buffer, 0.9)
    torch.testing.assert_close([buffer, direction], [momentum, 0.9 * momentum + 0.1 * grad])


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
@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1, 2**-8),
        (torch.float16, 1, 2**-11),
        (torch.float16, 2**-20, 2**-24),
        (torch.float16, 0, 2**-24),
    ],
    ids=str,
)
def test_stochastic_rounding_is_unbiased_and_the_same_on_every_backend(dtype, start, spacing, backend, device):
    def updated(update, seed):
        weight, grad = torch.full((64, 256), start, device=device, dtype=dtype), torch.ones(64, 256, device=device)
        seed = torch.tensor(seed, device=device)
        update(weight, grad, torch.zeros_like(grad), spacing / 4, gamma=1.0, steps=1, rounding_seed=seed)
        return weight

    weight = updated(ops.sinkhorn_update, 2**40 + 5)
    assert set(weight.unique().tolist()) == {start - spacing, start}
    assert (weight < start).float().mean().item() == pytest.approx(0.25, abs=0.015)
    assert_same_bits(weight, updated(functional.sinkhorn_update, 2**40 + 5))
    both_down = (weight < start) & (updated(ops.sinkhorn_update, 2**40 + 6) < start)
    assert both_down.float().mean().item() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_weight_learns_without_a_seed(dtype, backend, device):
    weight, grad, buffer = (torch.ones(16, 64, device=device, dtype=each) for each in (dtype, dtype, torch.float32))
    step = torch.finfo(dtype).eps / 16
    for _ in range(32):
        ops.sinkhorn_update(weight, grad, buffer, step, gamma=1.0, steps=1)
    moved = (1 - weight.float()) / (32 * step)
    # With the same noise in every step, most values would never move.
    assert moved.mean().item() == pytest.approx(1, abs=0.06) and (moved > 0).float().mean() > 0.95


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
