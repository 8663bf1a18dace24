import math

import pytest
import torch

import nnkit
from tests.harness import DTYPES
from tests.test_backend import run_python

pytestmark = pytest.mark.usefixtures("backend", "poisoned_allocations")

FILL, NAN_MARK = 2**31 - 1, 0x3F3F3F3F


def bits_of(values):
    return values.view(torch.int32 if values.dtype == torch.float32 else torch.int16)


def assert_exact(x, k, ranges=(None, None), **settings):
    """Against a stable sort of each row's range, which shares nothing with the definition."""
    begin, end = ranges
    values, indices = nnkit.ops.topk(x, k, begin=begin, end=end, **settings)
    # Rows with one range are sorted together.
    parts = [slice(row, row + 1) for row in range(len(x))] if begin is not None else [slice(None)]
    for part in parts:
        first, last = (0, x.shape[-1]) if begin is None else (int(begin[part]), int(end[part]))
        expected = (x[part, first:last].double() + 0).argsort(dim=-1, descending=True, stable=True)[:, :k] + first
        expected = expected if settings.get("sorted") else expected.sort().values
        count = expected.shape[1]
        assert torch.equal(indices[part, :count].long(), expected)
        assert torch.equal(bits_of(values[part, :count]), bits_of(x[part].gather(1, expected)))
        assert (indices[part, count:] == FILL).all() and (values[part, count:] == -math.inf).all()


def hard_rows(length, dtype, device):
    normal, tiny = torch.randn(length, device=device), torch.finfo(dtype).smallest_normal

    def drawn_from(*values):
        return torch.tensor(values, device=device)[torch.randint(len(values), (length,), device=device)]

    rows = [normal, normal + 100, normal - 100, normal * 1e-4, normal * 1e4, normal * tiny / 8]
    rows += [drawn_from(0.0, -0.0), drawn_from(-math.inf), drawn_from(3.0), drawn_from(-1.0, 2.0)]
    rows += [drawn_from(math.inf, -math.inf, 0.0, -0.0, 1.0), normal.sort().values, -normal.sort().values]
    patterns = torch.randint(256, (length * dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)
    return torch.stack([row.to(dtype) for row in rows] + [patterns.where(patterns == patterns, 0)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("length", "k", "by_value"), [(1001, 300, True), (32771, 100, False)])
def test_exact_for_any_values(device, dtype, length, k, by_value):
    assert_exact(hard_rows(length, dtype, device), k, sorted=by_value)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "k", "dtype"),
    [
        *[(length, 512, DTYPES[0]) for length in (1, 2047, 4096, 8185, 16384, 32768, 131072, 2**20 + 1)],
        (2**23, 1, DTYPES[1]),
        (2**23 - 1, 4096, DTYPES[0]),
        (2**23 - 1, 1000, DTYPES[2]),
        (129280, 512, DTYPES[2]),
        (32768, 4096, DTYPES[2]),
    ],
    ids=str,
)
def test_full_lengths(device, length, k, dtype):
    assert_exact(hard_rows(length, dtype, device), k, sorted=True)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 6, 768, 4096])
def test_ties_go_to_the_lower_index_at_every_batch_size(device, batch):
    assert_exact(torch.randint(300, (batch, 40000), device=device).bfloat16(), 1024, indices_type=torch.int32)


def test_each_of_float32s_last_bits_can_decide(device):
    lowest = torch.arange(16, dtype=torch.int32, device=device)[:, None]
    noise = torch.randint(4, (16, 1001), dtype=torch.int32, device=device) << lowest
    for row in (0x3F800000 + noise).view(torch.float32).split(8):
        assert_exact(row, 300)


def test_groups_of_groups(device):
    assert_exact(torch.randn(1, 300_001, device=device).bfloat16(), 4096)


@pytest.mark.parametrize(("length", "dtype"), [(200, DTYPES[0]), (200, DTYPES[2]), (40000, DTYPES[0])], ids=str)
def test_ranges_of_misaligned_rows_ignore_what_is_outside(device, length, dtype):
    begin = torch.tensor([0, 1, 7, 9, 33, 50, length - 3, length], device=device)
    end = torch.tensor([length, length - 1, 8, 9, length - 13, 75, length, length], device=device)
    padded = torch.full((len(begin), length + 6), math.nan, dtype=dtype, device=device)
    x = padded[:, 3:-3]
    x[::2] = math.inf
    for row, (first, last) in enumerate(zip(begin.tolist(), end.tolist(), strict=True)):
        x[row, first:last] = torch.randn(last - first)
        # The best of all lie at the range's two edges.
        x[row, first : min(first + 1, last)] = x[row, max(last - 1, first) : last] = 9
    assert_exact(x, 30, (begin.int(), end.int()), sorted=length == 200)


def test_fills_offsets_and_a_callers_buffer(device):
    x = torch.tensor([[1.0, 5, 3, 5], [-math.inf, 2, 9, 9]], device=device)
    guarded, per_row = torch.full((2, 8), 77, dtype=torch.int32, device=device), torch.tensor([4, 2], device=device)
    settings = {"end": per_row, "output_idx_offset": 100 * per_row, "indices_type": torch.int32, "sorted": True}
    fills = {"idx_oob_fill_value": -1, "value_oob_fill_value": 99.0}
    for buffer in (guarded[:, 1:4], guarded.new_empty(2, 3)):
        values, indices = nnkit.ops.topk(x, 3, output_idx=buffer, **settings, **fills)
        assert indices is buffer and indices.tolist() == [[401, 403, 402], [201, 200, -1]]
        assert values.tolist() == [[5, 5, 3], [2, -math.inf, 99]]
    assert (guarded[:, 0] == 77).all() and (guarded[:, 4:] == 77).all()
    values, only_indices = nnkit.ops.topk(x, 3, return_value=False, **settings, **fills)
    assert values is None and torch.equal(only_indices, indices)


def test_gradients_reach_the_chosen_entries_only(device):
    x = torch.tensor([[1.0, 5, 3, 5], [4, 2, 9, 9]], device=device, requires_grad=True)
    per_row = torch.tensor([4, 2], device=device)
    values, indices = nnkit.ops.topk(x, 3, True, end=per_row, output_idx_offset=per_row, idx_oob_fill_value=0)
    # The caller may change both results before backward.
    indices.zero_()
    values.mul_(2).backward(torch.tensor([[1.0, 2, 3], [4, 5, math.nan]], device=device))
    assert x.grad.tolist() == [[0, 2, 6, 4], [8, 10, 0, 0]]


@pytest.mark.parametrize(("length", "dtype"), [(5, DTYPES[1]), (900, DTYPES[2]), (40000, DTYPES[0])], ids=str)
def test_a_nan_marks_its_row_alone(device, length, dtype):
    x = torch.randn(4, length, device=device).to(dtype)
    expected = nnkit.ops.topk(x, 8, True)[1]
    # Among more infinities than places, and with its sign set.
    x[1], x[1, -1], x[2, 2] = math.inf, math.nan, -math.nan
    indices = nnkit.ops.topk(x, 8, True, abort_when_nan_found=False)[1]
    assert indices[1:3].tolist() == [[NAN_MARK] + [FILL] * 7] * 2
    assert torch.equal(indices[::3], expected[::3])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("input", {"input": torch.tensor([[1.0, math.nan, 2]])}),
        ("end", {"end": torch.tensor([4])}),
        ("end", {"end": torch.tensor([-1])}),
        ("begin", {"begin": torch.tensor([-1])}),
        ("begin", {"begin": torch.tensor([3]), "end": torch.tensor([2])}),
        ("output_idx_offset", {"output_idx_offset": torch.tensor([2**31 - 2])}),
    ],
)
def test_faults_in_values_raise_on_a_cpu(cpu_backend, name, arguments):
    buffer = torch.full((1, 2), 77, dtype=torch.int32)
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        nnkit.ops.topk(**{"input": torch.ones(1, 3)} | arguments, topk=2, indices_type=torch.int32, output_idx=buffer)
    assert (buffer == 77).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "message"), [("x[1, 39000] = torch.nan", "input: expected no NaN"), ("end += 2**30", "end: expected")]
)
def test_faults_in_values_are_asserted_on_a_gpu(backend, fault, message):
    code = f"""
import torch, nnkit
nnkit.set_backend({backend!r})
x, end = torch.randn(2, 40000).cuda(), torch.full((2,), 40000).cuda()
{fault}
print(nnkit.ops.topk(x, 8, end=end)[1].tolist())
"""
    done = run_python(code)
    assert done.returncode and message in done.stderr + done.stdout


@pytest.mark.parametrize(("length", "k", "reason"), [(5000, 4097, "topk of up to 4096"), (2**23 + 1, 2, "rows of up")])
def test_past_the_kernels_limits(backend, device, length, k, reason):
    x = torch.randn(1, length, device=device)
    if backend == "eager":
        torch.testing.assert_close(nnkit.ops.topk(x, k, True)[0], x.topk(k).values, rtol=0, atol=0)
    else:
        with pytest.raises(ValueError, match=reason):
            nnkit.ops.topk(x, k)


@pytest.mark.large
def test_more_than_2_to_the_31_elements(backend, device):
    if backend == "eager":
        pytest.skip("the definition's temporaries would take 40 GB")
    x = torch.empty(2**11 + 2, 2**20, dtype=torch.bfloat16, device=device).normal_().requires_grad_()
    values, indices = nnkit.ops.topk(x, 512)
    values.sum().backward()
    assert torch.equal(indices[-2:], nnkit.functional.topk(x[-2:], 512)[1])
    assert torch.equal(x.grad[-2:].nonzero()[:, 1], indices[-2:].flatten())
