"""FP8, MXFP8 and MXFP4: exact encodings, the edge cases of groups, layouts, and full sizes."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import nnkit
from nnkit import ops
from nnkit._diagnose.cases.quant import E2M1, decode
from tests.cases import CASES
from tests.cases.activation import FP8
from tests.cases.case import Maker
from tests.harness import DTYPES, assert_quantizes, assert_same_bits

# The interpreter's NumPy warns of overflows and NaNs, which are meant here.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
formats = pytest.mark.parametrize("fmt", ["fp8", "mxfp8", "mxfp4"])


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def around_boundaries(grid):
    """Both signs of a format's values, of the ties between them, and of the nearest float32 on each side."""
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    points = torch.cat([points, points.nextafter(grid[-1]), points.nextafter(grid[0])])
    return torch.cat([points, -points])


def every_16_bit_value(limit):
    bits = torch.arange(-(2**15), 2**15).short()
    values = torch.cat([bits.view(torch.bfloat16).float(), bits.view(torch.float16).float()])
    return values[values.abs() <= limit]


def in_groups_with(values, largest):
    """Rows of 8 groups of 128, each of which starts with `largest`."""
    values = F.pad(values, (0, -len(values) % (8 * 127))).view(-1, 127)
    return F.pad(values, (1, 0), value=largest).view(-1, 1024)


def test_fp8_codes_are_torchs(backend, device):
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    x = in_groups_with(torch.cat([around_boundaries(grid), every_16_bit_value(448)]), 448.0)
    data, scales = ops.quantize(x.to(device))
    assert (scales == 1).all()
    assert_equal(data.view(torch.uint8).cpu(), x.to(FP8).view(torch.uint8))


@pytest.mark.parametrize("exponent", [-30, 0, 125])
def test_fp4_codes_are_the_nearest(exponent, backend, device):
    grid = torch.tensor(E2M1[:8])
    values = torch.cat([around_boundaries(grid), every_16_bit_value(6) if exponent == 0 else grid])
    x = in_groups_with(values, 6.0)
    # argmin takes the first of equal distances, so the even codes come first.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = order[(x.double().abs().unsqueeze(-1) - grid[order]).abs().argmin(-1)] + 8 * x.signbit()
    data, scales = ops.quantize((x * 2.0**exponent).to(device), 128, "mxfp4")
    assert (scales == 127 + exponent).all()
    assert_equal(data.cpu(), (codes[:, 0::2] + 16 * codes[:, 1::2]).byte())


def test_worked_mxfp4(backend, device):
    x = F.pad(torch.tensor([0.25, 0.75, 2.5, 5.0, -6.0, 1.5], device=device), (0, 26))
    data, scales = ops.quantize(x, 32, "mxfp4")
    assert data.tolist() == [0x20, 0x64, 0x3F] + [0] * 13 and scales.tolist() == [127]
    assert ops.dequantize(data, scales).tolist() == [0, 1, 2, 4, -6, 1.5] + [0] * 26


def test_mxfp4_scales_round_up(backend, device):
    exponents = torch.arange(-35, 126, device=device)
    exact = torch.tensor([6 * 2.0**exponent for exponent in exponents.tolist()], device=device)
    amax = torch.stack([exact.nextafter(exact / 2), exact, exact.nextafter(exact * 1.1)], 1)
    _, scales = ops.quantize(amax.repeat_interleave(32, 1), 32, "mxfp4")
    assert_equal(scales.long(), 127 + exponents[:, None] + torch.tensor([0, 0, 1], device=device))


def test_every_code_decodes(backend, device):
    every_byte = torch.arange(256, device=device).byte()
    values = ops.dequantize(every_byte.view(FP8), torch.ones(2, device=device), out_dtype=torch.float32)
    assert_equal(values, every_byte.view(FP8).float())

    data, scales = every_byte.repeat(256, 1), every_byte[:, None].repeat(1, 16)
    expected = (decode(data, scales)[0] * scales[:, :1].view(torch.float8_e8m0fnu).cpu().double().to(device)).float()
    values = ops.dequantize(data, scales, out_dtype=torch.float32)
    assert_equal(values, expected)
    assert_equal(values[:255].signbit(), expected[:255].signbit())


@formats
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantize_has_the_definitions_bits(fmt, dtype, triton_backend, device):
    exponents = torch.linspace(-30, 12, 64) if dtype == torch.float16 else torch.linspace(-140, 124, 64)
    x = (torch.randn(64, 256).double() * exponents.double().exp2()[:, None]).to(dtype)
    actual = [each.cpu() for each in ops.quantize(x.to(device), 64, fmt)]
    assert_same_bits(actual, nnkit.functional.quantize(x, 64, fmt))
    assert_same_bits(actual, [each.cpu() for each in nnkit.functional.quantize(x.to(device), 64, fmt)])


@formats
@pytest.mark.parametrize("fault", [math.nan, -math.nan, math.inf, -math.inf], ids=["nan", "-nan", "inf", "-inf"])
def test_a_value_that_is_not_finite_spoils_its_group_alone(fmt, fault, backend, device):
    x = torch.full((32, 64), 6.0, device=device)
    x.diagonal().fill_(fault)
    data, scales = ops.quantize(x, 32, fmt)
    if fmt == "fp8":
        assert scales[:, 0].isnan().all() and data.float()[:, :32].isnan().all()
    elif fmt == "mxfp8":
        assert (scales[:, 0] == 255).all() and data.float()[:, :32].isnan().all()
    else:
        assert (scales[:, 0] == 255).all() and (data[:, :16] == 0).all()
    values = ops.dequantize(data, scales)
    assert values[:, :32].isnan().all() and (values[:, 32:] == 6).all()


@formats
def test_a_group_of_zeros(fmt, backend, device):
    data, scales = ops.quantize(torch.zeros(32, device=device), 32, fmt)
    assert scales.item() == {"fp8": pytest.approx(1e-10 / 448, rel=1e-6, abs=0), "mxfp8": 85, "mxfp4": 92}[fmt]
    assert (data.view(torch.uint8) == 0).all()


def test_the_clamp_holds_on_every_path(backend, device):
    x = torch.full((3, 64), 50.0, device=device)
    x[1, 0] = x[2, 32] = math.nan
    for fmt, expected in (("fp8", 100.0), ("mxfp8", 96.0), ("mxfp4", 96.0)):
        values = ops.dequantize(*ops.silu_and_mul_quant(x, 32, fmt, 10.0))
        assert (values[0] == expected).all() and values[1:].isnan().all()


@formats
def test_an_unused_row_leaves_the_other_scales_alone(fmt, backend, device):
    x = torch.randn(145, 256, device=device, dtype=torch.bfloat16)
    x[144] = 1e4
    for layout in ("row", "column"):
        padded = ops.silu_and_mul_quant(x, 128, fmt, scale_layout=layout)
        assert_same_bits(ops.silu_and_mul_quant(x[:144], 128, fmt), [each[:144] for each in padded])


def test_the_scale_comes_from_the_unrounded_product(backend, device):
    # 33·2.921875 is 96.42, which bfloat16 holds as 96.5, and 35·2.75 is 96.25, which it holds as 96 = 6·2⁴.
    x = torch.tensor([[33.0, 2.921875], [35.0, 2.75]], device=device).bfloat16().repeat_interleave(32, 1)
    assert ops.silu_and_mul_quant(x, 32, "fp8")[1][0].item() == pytest.approx(33 * 2.921875 / 448, rel=1e-6)
    assert ops.silu_and_mul_quant(x, 32, "mxfp4")[1][1].item() == 127 + 5


def test_sizes_that_do_not_fit_are_refused(backend, device):
    x = torch.ones(2, 384, device=device)
    with pytest.raises(ValueError, match="group_size: expected a divisor of the quantised width 192, got 128"):
        ops.silu_and_mul_quant(x)
    data, scales = ops.quantize(x)
    with pytest.raises(ValueError, match=r"scales: expected shape .* of the 384 values in a row, got \[2, 2\]"):
        ops.dequantize(data, scales[:, :2])
    with pytest.raises(TypeError, match=r"scales: expected dtype torch\.float32 or .*, got torch\.float16"):
        ops.dequantize(data, scales.half())


@formats
def test_groups_are_by_default_the_formats_own(fmt, backend, device):
    x, size = torch.randn(2, 256, device=device), 128 if fmt == "fp8" else 32
    for op in (ops.quantize, ops.silu_and_mul_quant):
        assert_same_bits(op(x, fmt=fmt), op(x, size, fmt))


def test_mxfp8_rounds_its_scales_up_to_powers_of_two_and_is_an_fp8_tables_format(backend, device):
    x = torch.zeros(3, 32, device=device)
    x[:, 0] = torch.tensor([448, 448.00004, -1], device=device)
    data, scales = ops.quantize(x, fmt="mxfp8")
    assert scales.flatten().tolist() == [127, 128, 119] and data.float()[:, 0].tolist() == [448, 224, -256]
    table = nnkit.Engram(8, 3, row_width=32, fp8=True, device=device).embed
    table.load_state_dict({"weight": data, "scale": scales})
    for held in (scales, scales.view(torch.float8_e8m0fnu)):
        assert_same_bits(ops.dequantize(data, held), table(torch.arange(3, device=device)))


@pytest.mark.parametrize(("rows", "width"), [(12, 384), (1, 384), (12, 128)])
def test_column_scales_have_the_products_strides(rows, width, backend, device):
    def quantize(x):
        return ops.quantize(x, scale_layout="column")

    x = torch.randn(rows, width, device=device)
    data, scales = quantize(x)
    with FakeTensorMode() as mode:
        assert scales.stride() == quantize(mode.from_tensor(x))[1].stride() == (1, rows)
    assert_same_bits((data, scales), ops.quantize(x))
    assert_same_bits(ops.dequantize(data, scales), ops.dequantize(data, scales.contiguous()))


def test_both_layouts_and_a_numeric_scale_compile(triton_backend, device):
    def round_trip(x, scale):
        data, scales = ops.silu_and_mul_quant(x, limit=scale, scale_layout="column")
        return scales, ops.dequantize(data, scales), ops.scaled_silu_and_mul(x, scale)

    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for rows, scale in ((4, 1.5), (9, 2.5)):
        x = torch.randn(rows, 512, device=device)
        actual = compiled(x, scale)
        assert actual[0].stride() == (1, rows)
        assert_same_bits(actual, round_trip(x, scale))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 144, 4096])
def test_torchs_block_scaled_product_takes_the_output(rows, backend, device):
    cuda = tuple(map(int, (torch.version.cuda or "0.0").split(".")))
    if torch.cuda.get_device_capability(device) != (9, 0) or cuda < (12, 9):
        pytest.skip("needs Hopper and CUDA 12.9")
    # Sizes that differ by row and by group, so that a scale read from the wrong place shows.
    x, weight = (
        (torch.randn(count, groups, 128, device=device) * torch.rand(count, groups, 1, device=device) * 4).flatten(1)
        for count, groups in ((rows, 16), (256, 8))
    )
    a, a_scales = ops.silu_and_mul_quant(x.bfloat16(), limit=10.0, scale_layout="column")
    b, b_scales = ops.quantize(weight.bfloat16(), scale_layout="column")
    wide_a, wide_b = (
        ops.dequantize(*pair, out_dtype=torch.float32).double() for pair in ((a, a_scales), (b, b_scales))
    )
    by_row, by_block = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    blocks = torch.rand(2, 8, device=device) + 0.5
    blocked_b = b.double() * blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)
    for product, right in (
        (F.scaled_mm(a, b.t(), a_scales, by_row, b_scales, by_row, output_dtype=torch.bfloat16), wide_b),
        (torch._scaled_mm(a, b.t(), a_scales, b_scales.t(), out_dtype=torch.bfloat16), wide_b),
        (F.scaled_mm(a, b.t(), a_scales, by_row, blocks.t(), by_block, output_dtype=torch.bfloat16), blocked_b),
    ):
        expected = wide_a @ right.t()
        assert (product - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 4096, 6400, 8192])
@pytest.mark.parametrize(
    "sizes",
    [
        {"fmt": "fp8", "group_size": 128, "scale_layout": "column"},
        {"fmt": "fp8", "group_size": 64, "limit": 3.0},
        {"fmt": "mxfp4", "group_size": 32},
        {"fmt": "mxfp4", "group_size": 32, "limit": 3.0},
    ],
    ids=lambda sizes: "-".join(map(str, sizes.values())),
)
@pytest.mark.parametrize(
    "counts", [(1, 31, 4097), pytest.param((163840,), marks=pytest.mark.large)], ids=["few", "many"]
)
def test_full_size(counts, sizes, width, triton_backend, device):
    case, chunk = CASES["silu_and_mul_quant"], 4096
    for rows in counts:
        arguments = case.inputs(Maker((rows,), torch.bfloat16, device), width=width // 2, **sizes)
        data, scales = case.op(**arguments)
        values = ops.dequantize(data, scales)
        for part in (slice(start, start + chunk) for start in range(0, rows, chunk)):
            exact = nnkit.functional.silu_and_mul(arguments["x"][part].double(), arguments["limit"])
            assert_quantizes(data[part], scales[part], exact, sizes["group_size"], sizes["fmt"])
            assert torch.equal(values[part], nnkit.functional.dequantize(data[part], scales[part]))
