"""gelu_fast, scaled_silu_and_mul, and every activation at extreme values and at full size."""

import math

import pytest
import torch

import nnkit
from tests.cases import CASES
from tests.cases.activation import FP8
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, run, tensors_in, upstream

# The interpreter's NumPy warns of overflows and NaNs, which are meant here.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

EXTREMES = [sign * size for size in (0.0, 1e-30, 1.5, 12.0, 88.0, 200.0, 1e13, 1e30, math.inf) for sign in (1, -1)]


def assert_like_the_definition(case, arguments):
    actual, expected = (run(case, function, arguments).tensors for function in (case.op, case.definition))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.tilelang
def test_swiglu_at_extreme_values(limit, kernel_backend, device):
    values = torch.tensor([*EXTREMES, math.nan], device=device)
    # Between e⁻⁸⁷ and float32's smallest value, the kernels flush the sigmoid to 0.
    pairs = torch.cartesian_prod(values[values != -88], values)
    assert_like_the_definition(CASES["silu_and_mul"], {"x": pairs, "limit": limit})


def test_gelu_at_extreme_values(triton_backend, device):
    assert_like_the_definition(CASES["gelu_fast"], {"x": torch.tensor([*EXTREMES, math.nan], device=device)})


def test_gelu_follows_its_formula(backend, device):
    points = [-3.0, -0.5, 0.0, 1.0, 4.0]
    expected = [x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) for x in points]
    assert nnkit.ops.gelu_fast(torch.tensor(points, device=device)).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (4096,), (2, 4097), (8191,)], ids=str)
def test_gelu_takes_any_shape(shape, backend, device):
    assert_matches_definition(CASES["gelu_fast"], {"x": torch.randn(shape, device=device)})


@pytest.mark.tilelang
def test_fp8_saturates_and_keeps_nan(backend, device):
    up = torch.tensor([1.0, -3.25, 449.0, 480.0, -1e30, math.inf, -math.inf, math.nan], device=device)
    out = nnkit.ops.scaled_silu_and_mul(torch.cat([torch.full_like(up, 64.0), up]), 64)
    expected = torch.tensor([1.0, -3.25, 448.0, 448.0, -448.0, 448.0, -448.0, math.nan], device=device)
    assert out.dtype == FP8
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.tilelang
def test_fp8_rounds_to_the_nearest_with_ties_to_even(kernel_backend, device):
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (values[:-1] + values[1:]) / 2
    sizes = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    up = torch.cat([sizes, -sizes]).to(device)
    # SiLU(64) is 64 in float32.
    out = nnkit.ops.scaled_silu_and_mul(torch.stack([torch.full_like(up, 64.0), up], -1), 64)
    assert_same_bits(out.view(torch.uint8).flatten(), up.to(FP8).view(torch.uint8))


@pytest.mark.tilelang
def test_a_scale_may_be_a_number_or_any_one_element_tensor(backend, device):
    x = torch.randn(16, device=device)
    expected = nnkit.ops.scaled_silu_and_mul(x, 0.3, torch.float32)
    torch.testing.assert_close(expected, nnkit.functional.silu_and_mul(x) / 0.3)
    for shape in [(), (1,), (1, 1)]:
        assert_same_bits(nnkit.ops.scaled_silu_and_mul(x, x.new_full(shape, 0.3), torch.float32), expected)


@pytest.mark.parametrize("name", ["scaled_silu_and_mul", "silu_and_mul_quant", "quantize", "dequantize"])
def test_forward_only_ops_return_detached_tensors(name, backend, device):
    case = CASES[name]
    sizes = case.example | ({"fmt": "fp8"} if "fmt" in case.example else {})
    arguments = case.inputs(Maker((2,), torch.float32, device), **sizes)
    assert [tensor.requires_grad_() for tensor in tensors_in(arguments)]
    assert not any(output.requires_grad for output in tensors_in(case.op(**arguments)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["silu_and_mul", "scaled_silu_and_mul", "gelu_fast"])
@pytest.mark.parametrize("width", [1024, 6400, 8192])
def test_full_size(name, width, triton_backend, device):
    case, rows, chunk = CASES[name], 32768, 4096
    sizes = case.shapes[0].sizes | {"width": width if name == "gelu_fast" else width // 2}
    arguments = case.inputs(Maker((rows,), torch.bfloat16, device), **sizes)
    x = arguments["x"].requires_grad_()
    out = case.op(**arguments)
    # The gradient that `run` gives a chunk, for every chunk.
    grads = (
        torch.autograd.grad(out, x, upstream([out[:chunk]])[0].repeat(rows // chunk, 1)) if out.requires_grad else ()
    )
    for start in range(0, rows, chunk):
        part = slice(start, start + chunk)
        expected = assert_matches_definition(case, arguments | {"x": x.detach()[part]})
        assert_same_bits([each.detach()[part] for each in (out, *grads)], expected.tensors)
