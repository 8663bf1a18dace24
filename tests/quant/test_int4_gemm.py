"""Packing, and the INT4 products against integer arithmetic."""

import functools

import pytest
import torch

import nnkit
from nnkit import functional
from nnkit._diagnose.cases.int4 import gemm_inputs, linear_inputs
from nnkit.functional.quant import int4_linear as definition
from nnkit.ops import int4_gemm, pack_int4, unpack_int4
from nnkit.ops.quant.int4_linear import int4_linear
from tests.cases.case import Maker
from tests.harness import assert_same_bits

poisoned = pytest.mark.usefixtures("poisoned_allocations")

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def integer_product(a_packed, b_packed):
    return (unpack_int4(a_packed).double() @ unpack_int4(b_packed).double().T).int()


def assert_linear_is_right(arguments):
    torch.testing.assert_close(int4_linear(**arguments), definition.int4_linear(**arguments))


def test_the_layout(device):
    assert pack_int4(torch.tensor([1, 2, -1, 0, -8, 7], device=device)).tolist() == [0x21, 0x0F, 0x78]
    every = torch.arange(256, device=device).to(torch.uint8)
    expected = [nibble - 16 * (nibble > 7) for byte in range(256) for nibble in (byte % 16, byte // 16)]
    assert unpack_int4(every).tolist() == expected
    assert torch.equal(pack_int4(unpack_int4(every)), every)


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED, ids=str)
def test_values_out_of_range_are_refused(dtype, device):
    assert pack_int4(torch.tensor([0, 7], dtype=dtype).to(device)).tolist() == [0x70]
    for value in (8, torch.iinfo(dtype).max, *((-9, torch.iinfo(dtype).min) if dtype in SIGNED else ())):
        with pytest.raises(ValueError, match=f"^x: expected values from -8 to 7, got {value}$"):
            pack_int4(torch.tensor([0, value], dtype=dtype).to(device))


def test_a_compiled_pack_still_checks():
    with pytest.raises(RuntimeError, match="expected values from -8 to 7"):
        torch.compile(pack_int4, fullgraph=True, backend="aot_eager")(torch.tensor([0, 8]))


def test_what_cannot_be_packed():
    with pytest.raises(ValueError, match="x: expected an even last dimension"):
        pack_int4(torch.zeros(2, 3, dtype=torch.int8))
    for dtype in (torch.float32, torch.bool):
        with pytest.raises(TypeError, match="x: expected dtype"):
            pack_int4(torch.zeros(2, dtype=dtype))


def test_the_definition_is_exact_past_float32(device, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    a = torch.full((17, 400_002), 7, dtype=torch.int8, device=device)
    a[:, 0] = torch.arange(17) % 8
    packed = pack_int4(a)
    expected = 49 * 400_001 + a[:, :1].int() * a[:, 0]
    with torch.autocast(device.type, torch.bfloat16):
        assert expected.min() > 2**24 and torch.equal(functional.int4_gemm(packed, packed), expected)


def test_the_longest_sum(device):
    packed = torch.full((1, 2**24), 0x88, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=r"a_packed: expected K up to 33554430, .* got 33554432"):
        int4_gemm(packed, packed)
    assert int4_gemm(packed[:, 1:], packed[:, 1:]).item() == 2**31 - 128


def test_sums_that_would_overflow_at_the_kernels_scale(triton_backend, device):
    width = 2**17 + 2**13
    weight = torch.full((1, width // 2), 0x88, dtype=torch.uint8, device=device)
    assert int4_gemm(weight, weight).item() == 64 * width
    x, scales = torch.full((width,), 127.0, device=device), torch.ones(1, 1, device=device)
    assert int4_linear(x, weight, scales).item() == -8 * 127 * width


def test_the_kernels_overflow_nowhere_with_many_tokens(device):
    tiles = pytest.importorskip("nnkit.kernels.triton.quant.int4_tiles")
    for tokens in tiles.TOKEN_CLASSES:
        tile = tiles.choose_tile(tokens, 2**16, 2**16, 0, device)
        assert 2**17 / tile.splits * (16 * 8) ** 2 < 2**31 and not tile.persistent


# Each class of token counts, with ragged edges, split K, and rows that the copy engine cannot read or write.
@pytest.mark.parametrize(
    ("tokens", "outputs", "width"), [(1, 1, 32), (17, 40, 4640), (33, 67, 416), (130, 520, 544), (70, 67, 290)]
)
@poisoned
def test_the_products_in_every_kind_of_tile(tokens, outputs, width, triton_backend, device):
    make = Maker((tokens,), torch.float32, device)
    arguments = gemm_inputs(make, outputs, width)
    assert torch.equal(int4_gemm(**arguments), integer_product(**arguments))
    assert_linear_is_right(linear_inputs(make, outputs, width))


@pytest.mark.parametrize(
    ("tokens", "outputs", "width", "group_size"), [(2, 8, 2688, 128), (2, 5, 2816, 256), (130, 72, 192, 64)]
)
@poisoned
def test_groups_in_every_kind_of_tile(tokens, outputs, width, group_size, triton_backend, device):
    assert_linear_is_right(linear_inputs(Maker((tokens,), torch.float32, device), outputs, width, group_size))


def test_each_group_has_its_own_scale(backend, device):
    codes = torch.randint(-8, 8, (5, 128), device=device)
    x = torch.randint(-127, 128, (3, 128), device=device).float()
    x[:, 0] = 127
    scales = torch.tensor([1.0, 2, 4, 8], device=device)
    out = int4_linear(x, pack_int4(codes), scales[:, None].repeat(1, 5), group_size=32)
    assert_same_bits(out, (x.double() @ (codes * scales.repeat_interleave(32)).double().T).float())


@pytest.mark.parametrize(("bits", "top"), [(8, 127), (4, 7)])
def test_activations_round_to_even_on_their_own_tokens_scale(bits, top, backend, device):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -3.5, -top], device=device) * torch.tensor([[1], [2**20]], device=device)
    identity = pack_int4(torch.eye(6, dtype=torch.int8, device=device))
    out = int4_linear(x, identity, torch.ones(1, 6, device=device), activation_bits=bits)
    assert out.tolist() == [[code * scale for code in (0, 2, 2, 0, -4, -top)] for scale in (1, 2**20)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("group_size", [None, 32])
def test_a_bad_token_spoils_only_itself(group_size, backend, device):
    arguments = linear_inputs(Maker((7,), torch.float32, device), 24, 96, group_size)
    clean, x = int4_linear(**arguments), arguments["x"]
    x[1, 95], x[2, 0], x[3, 40], x[4], x[5] = torch.nan, torch.inf, -torch.inf, 0, 1e-44
    out = int4_linear(**arguments)
    assert out[1:4].isnan().all()
    assert_same_bits([out[0], out[6], out[4], out[5]], [clean[0], clean[6], arguments["bias"], arguments["bias"]])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 50, 256, 500, 2050])
@poisoned
def test_at_a_models_size(tokens, device):
    make = Maker((tokens,), torch.bfloat16, device)
    with nnkit.use_backend("triton"):
        arguments = gemm_inputs(make, 6144, 4096)
        assert torch.equal(int4_gemm(**arguments), integer_product(**arguments))
        for group_size in (None, 128):
            arguments = linear_inputs(make, 6144, 4096, group_size)
            assert_linear_is_right(arguments)
            # The programs that share a tile finish in any order.
            first, *others = (int4_linear(**arguments) for _ in range(20))
            assert all(torch.equal(first, other) for other in others)


def test_bytes_may_be_held_as_int8(backend, device):
    a, b = torch.randint(-8, 8, (5, 64)), torch.randint(-8, 8, (3, 64))
    a_packed, b_packed = (pack_int4(each).to(device) for each in (a, b))
    assert torch.equal(unpack_int4(a_packed.view(torch.int8)).cpu(), a.to(torch.int8))
    for left, right in ((torch.int8, torch.int8), (torch.uint8, torch.int8), (torch.int8, torch.uint8)):
        assert torch.equal(int4_gemm(a_packed.view(left), b_packed.view(right)).cpu(), (a @ b.T).int())
