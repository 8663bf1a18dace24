import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import nnkit
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, dissimilarity, in_float64, run

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

CASE = CASES["sparse_attention"]
V4 = {"heads": 64, "head_dim": 512, "listed": 512, "ranges": 1, "max_range": 128}


def inputs(device, lead=(9,), dtype=torch.float32, **sizes):
    return CASE.inputs(Maker(lead, dtype, device), **CASE.example | sizes)


def test_a_causal_window_equals_torchs_attention(backend, device):
    q, kv = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 11, 3, 24), (2, 11, 24)])
    token = torch.arange(11, device=device)
    ranges = torch.stack([(token - 4).clamp_min(0), token + 1], -1).expand(2, 11, 2).unsqueeze(-2)
    ours = nnkit.ops.sparse_attention(q, kv, None, ranges=ranges, max_range=5, value_dim=16)
    keys, behind = kv.unsqueeze(1).expand(-1, 3, -1, -1), token.unsqueeze(1) - token
    theirs = F.scaled_dot_product_attention(q.transpose(1, 2), keys, keys[..., :16], (behind >= 0) & (behind < 5))
    results = [(out, *torch.autograd.grad(out.square().sum(), (q, kv))) for out in (ours, theirs.transpose(1, 2))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sinks", [True, False])
def test_tokens_without_keys_get_zeros_and_give_no_gradient(sinks, backend, device):
    arguments = inputs(device, ranges=0, sinks=sinks)
    arguments["indices"] = torch.tensor([-1, 40, -7, 2**32 + 1], device=device).expand(9, -1)
    assert not any(each.any() for each in run(CASE, CASE.op, arguments).tensors)
    lse = CASE.op(**arguments, return_lse=True)[1]
    torch.testing.assert_close(lse, arguments["sinks"].expand(9, -1) if sinks else torch.full_like(lse, -torch.inf))


@pytest.mark.parametrize(("sink", "scale"), [(30.0, None), (-1e4, None), (1e4, None), (0.0, 8.0)])
def test_a_dominant_sink_and_huge_scores(sink, scale, kernel_backend, device):
    arguments = inputs(device, scale=scale)
    actual = run(CASE, CASE.op, arguments | {"sinks": arguments["sinks"] + sink})
    wide = {name: arguments[name].double() for name in ("q", "kv")} | {"sinks": (arguments["sinks"] + sink).double()}
    for ours, exact in zip(actual.tensors, run(CASE, CASE.definition, arguments | wide).tensors, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2e-4 * exact.abs().max().item() + 1e-30)


@pytest.mark.parametrize(
    ("op", "sizes", "size"),
    [
        ("sparse_attention", {"heads": 17, "head_dim": 512}, 2e-4),
        ("sparse_attention", {"heads": 3, "head_dim": 512}, 2e-4),
        ("indexer_scores", {"heads": 64, "head_dim": 128}, 2e-5),
    ],
)
def test_a_small_gradient_survives_float16(op, sizes, size, triton_backend, device):
    case = CASES[op]
    arguments = case.inputs(Maker((2,), torch.float16, device), **sizes, keys=300, listed=256)
    arguments["indices"] = torch.arange(256, device=device).expand(2, -1)
    results, upstream = [], None
    for function, each in [
        (case.op, arguments),
        (case.definition, arguments),
        (case.definition, in_float64(arguments)),
    ]:
        out = function(**each | {"q": (q := each["q"].clone().requires_grad_())})
        upstream = size * torch.randn_like(out) if upstream is None else upstream
        results += torch.autograd.grad(out, q, upstream.to(out.dtype))
    ours, eager = ((each - results[2]).norm() for each in results[:2])
    assert ours < 2 * eager


def test_keys_that_nothing_lists_may_be_nan(backend, device):
    arguments = inputs(device, ranges=0)
    arguments["indices"] = arguments["indices"].where(arguments["indices"] > 0, -1)
    expected = run(CASE, CASE.op, arguments)
    arguments["kv"][0] = torch.nan
    assert_same_bits(run(CASE, CASE.op, arguments).tensors, expected.tensors)


@pytest.mark.parametrize("scratch", [1, 150_000, 400_000])
def test_any_chunks_of_tokens_give_the_same_gradients(scratch, triton_backend, device, monkeypatch):
    monkeypatch.setattr("nnkit.kernels.triton.attention.row_sums.SCRATCH_BYTES", scratch)
    assert_matches_definition(CASE, inputs(device, (3, 4), ranges=2))


def test_ranges_across_groups_of_tokens(triton_backend, device):
    assert_matches_definition(CASE, inputs(device, (131,), keys=150, listed=0, max_range=9))


BAD_RANGES = {
    "0 . begin": [[-1, 1], [0, 2]],
    "begin . end": [[2, 1], [0, 2]],
    "number of keys": [[38, 40], [38, 41]],
    "max_range": [[0, 5], [0, 6]],
    "grow by 0 or 1": [[0, 1], [0, 3]],
    "each end": [[0, 2], [0, 1]],
    "expected 0": [[0, 1], [0, 2**32 + 2]],
}


@pytest.mark.parametrize("words", BAD_RANGES)
def test_bad_ranges_are_refused(words, cpu_backend):
    with pytest.raises(ValueError, match=f"ranges: .*{words}"):
        CASE.op(**inputs("cpu", (2,)) | {"ranges": torch.tensor(BAD_RANGES[words]).unsqueeze(1)})


@pytest.mark.gpu
@pytest.mark.parametrize("words", ["number of keys", "grow by 0 or 1"])
def test_bad_ranges_stop_a_gpu(words):
    code = f"""
import torch, nnkit
torch.set_default_device("cuda")
ranges = torch.tensor({BAD_RANGES[words]}).unsqueeze(1)
print(nnkit.ops.sparse_attention(torch.ones(2, 3, 24), torch.ones(40, 24), None, ranges=ranges, max_range=5))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode and words in done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {"ranges": 2, "max_range": 300}),
        (torch.bfloat16, {"heads": 128, "listed": 1000, "ranges": 0}),
        (torch.bfloat16, {"heads": 70, "listed": 0, "ranges": 2, "max_range": 150}),
        (torch.bfloat16, {"heads": 70, "listed": 70, "max_range": 257}),
        (torch.bfloat16, {"head_dim": 576, "value_dim": 512}),
        (torch.float32, {"heads": 16, "head_dim": 576, "value_dim": 512}),
    ],
)
def test_real_sizes(dtype, sizes, triton_backend, device):
    arguments = inputs(device, (2, 150), dtype, **V4 | {"keys": 700} | sizes)
    first = assert_matches_definition(CASE, arguments)
    assert_same_bits(run(CASE, CASE.op, arguments).tensors, first.tensors)


@pytest.mark.gpu
def test_real_sizes_without_hoppers_kernels(triton_backend, device, monkeypatch):
    monkeypatch.setattr("nnkit.kernels.triton.attention.hopper.takes", lambda *_: False)
    assert_matches_definition(CASE, inputs(device, (150,), torch.bfloat16, **V4, keys=700))


@pytest.mark.large
@pytest.mark.parametrize("hopper", [True, False])
def test_more_than_2_to_the_31_elements_take_little_scratch(hopper, triton_backend, device, monkeypatch):
    if not hopper:
        monkeypatch.setattr("nnkit.kernels.triton.attention.hopper.takes", lambda *_: False)
    arguments = inputs(device, (2**16 + 64,), torch.bfloat16, **V4, keys=2**16)
    tail = arguments | {name: arguments[name][-64:].clone() for name in ("q", "indices", "ranges")}
    results = []
    for each in (tail, arguments):
        leaves = [each[name].requires_grad_() for name in CASE.differentiable]
        out = CASE.op(**each)
        upstream = torch.zeros_like(out)
        upstream[-64:] = tail["q"].detach()
        torch.cuda.reset_peak_memory_stats()
        grads = torch.autograd.grad(out, leaves, upstream)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.6 * 2**30
        results.append([out[-64:], grads[0][-64:], *grads[1:]])
    assert max(map(dissimilarity, *results)) < 1e-5
