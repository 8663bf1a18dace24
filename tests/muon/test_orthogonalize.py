"""The definition against singular value decompositions, and the kernels on the inputs that upset an iteration."""

import pytest
import torch

import nnkit
from nnkit import functional, ops
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits

pytestmark = [
    pytest.mark.usefixtures("poisoned_allocations"),
    # The interpreter's NumPy warns of each infinity and NaN.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:(triton|numpy)"),
]

SPECTRA = {
    "1/i": lambda at: 1 / (at + 1),
    "over six decades": lambda at: 10 ** (-6 * at / len(at)),
    "rank one": lambda at: (at == 0).float(),
    "a cliff": lambda at: torch.where(at < len(at) / 2, 1.0, 10 ** (-1 - 4 * at / len(at))),
}


def with_spectrum(values, rows, columns):
    left, right = (torch.linalg.qr(values.new_empty(side, len(values)).normal_())[0] for side in (rows, columns))
    return left * values @ right.T


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (2, 3, 6, 6)], ids=str)
def test_the_definition_maps_each_singular_value_by_the_polynomials(shape):
    x = torch.randn(shape, dtype=torch.float64)
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for step in range(10):
        a, b, c = (3.4445, -4.7750, 2.0315) if step < 8 else (2, -1.5, 0.5)
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(functional.orthogonalize(x), left * values.unsqueeze(-2) @ right)


def test_ten_steps_settle_every_value_above_their_reach():
    values = torch.logspace(0, -4.3, 60, dtype=torch.float64)
    settled = torch.linalg.svdvals(functional.orthogonalize(with_spectrum(values, 60, 80)))
    assert (values / values.norm()).min() > 2.4e-5 and (settled - 1).abs().max() < 0.01


def assert_stable(spectrum, rows, columns, device):
    values = SPECTRA[spectrum](torch.arange(min(rows, columns), device=device))
    x = with_spectrum(values, rows, columns).bfloat16()
    result = assert_matches_definition(CASES["orthogonalize"], {"matrices": x}).outputs[0].double()
    exact, eager = functional.orthogonalize(x.double()), functional.orthogonalize(x).double()
    assert torch.linalg.eigvalsh(result @ result.T if rows <= columns else result.T @ result)[-1].sqrt() < 1.01
    # It descends as steeply as the exact one.
    assert (result * x).sum() > 0.99 * (exact * x).sum()
    return [((each - exact) @ x.double().T).norm() for each in (result, eager)]


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("columns", [64, 40], ids=["in pairs", "singly"])
def test_decaying_and_low_rank_spectra_are_stable(spectrum, columns, triton_backend, device):
    # Rounding noise is lifted to full size too, and would hide an error in the directions that matter.
    ours, eager = assert_stable(spectrum, 40, columns, device)
    assert ours <= 2 * eager


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1536, 2048), (4096, 4096), (4096, 1024), (128, 2048)], ids=str)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_they_are_stable_at_full_size(spectrum, shape, triton_backend, device):
    assert_stable(spectrum, *shape, device)


# Each of the tiles, with tails, on both sides of the diagonal.
@pytest.mark.parametrize(("height", "width"), [(70, 101), (277, 421), (421, 277), (400, 400)])
def test_matrices_of_several_tiles(height, width, triton_backend, device):
    case, steps = CASES["orthogonalize"], DEEPSEEK_STEPS if device.type == "cuda" else DEEPSEEK_STEPS[:2]
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if device.type == "cuda" else (torch.bfloat16,):
        make = Maker((50,) if device.type == "cuda" else (2,), dtype, device)
        assert_matches_definition(case, case.inputs(make, width, height, coefficients=steps))


def test_cubic_steps(triton_backend, device):
    case = CASES["orthogonalize"]
    arguments = case.inputs(Maker((2,), torch.bfloat16, device), 24, 24, coefficients=[(1.5, -0.5, 0)] * 2)
    assert_matches_definition(case, arguments)


def test_steep_steps_stay_stable(triton_backend, device):
    """Paired, such a step would magnify the first product's rounding errors 67-fold."""
    steps = [(8.2051, -22.9019, 16.4607), (4.0669, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250)]
    x = with_spectrum(SPECTRA["1/i"](torch.arange(16, device=device)), 16, 48).bfloat16()
    assert_matches_definition(CASES["orthogonalize"], {"matrices": x, "coefficients": steps})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_scale_zero_and_nan_are_each_matrixs_own(dtype, backend, device):
    x = torch.randn(16, 32, device=device).to(dtype)
    scales = torch.tensor([1, 2.0**-100, 2.0**120, 0, 2.0**-133, torch.nan], device=device, dtype=dtype)
    plain, small, large, zero, subnormal, nan = ops.orthogonalize(
        x * scales[:, None, None], coefficients=DEEPSEEK_STEPS[-3:]
    )
    assert_same_bits([small, large], [plain, plain])
    assert plain.any() and not zero.any() and nan.isnan().all()
    # The interpreter misreads bfloat16's subnormals.
    assert not subnormal.any() or (backend, device.type, dtype) == ("triton", "cpu", torch.bfloat16)


def test_a_side_past_the_limit_is_declined(triton_backend, device):
    with pytest.raises(ValueError, match="shorter side of up to 65536, got 65537"):
        nnkit.ops.orthogonalize(torch.zeros((), device=device).expand(2**16 + 1, 2**16 + 1))
