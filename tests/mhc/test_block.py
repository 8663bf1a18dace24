"""mHC against independent truth, and against the faults that other libraries shipped."""

import math

import pytest
import torch
from torch import nn

import nnkit
from nnkit import functional, ops
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, in_float64, leaves, prepare, run, tensors_in


def lively_block(sublayer, width, device, **settings):
    block = nnkit.MHCBlock(sublayer, width, device=device, **settings)
    nn.init.ones_(block.scale)
    nn.init.normal_(block.base)
    return block


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("mhc_")])
def test_definitions_pass_gradcheck(name):
    case = CASES[name]
    sizes = case.example | {key: 2 for key in ("streams", "width") if key in case.example}
    arguments = prepare(case, in_float64(case.inputs(Maker((2,), torch.float32, "cpu"), **sizes)))
    # gradcheck perturbs its inputs in place.
    assert torch.autograd.gradcheck(lambda *_: tuple(tensors_in(case.definition(**arguments))), leaves(case, arguments))


@pytest.mark.tilelang
def test_sinkhorn_of_two_streams_has_a_closed_form(backend, device):
    # The doubly stochastic scaling of [[a, b], [c, d]] has √(ad)/(√(ad) + √(bc)) on its diagonal.
    diagonal = math.sqrt(1 * 4) / (math.sqrt(1 * 4) + math.sqrt(2 * 3))
    comb = ops.mhc_sinkhorn(torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device).log(), eps=0.0)
    torch.testing.assert_close(comb.cpu(), torch.tensor([[diagonal, 1 - diagonal], [1 - diagonal, diagonal]]))


def test_block_and_head_match_transformers(backend, device):
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = v4.DeepseekV4Config(hidden_size=24, hc_mult=4)
    x, sublayer = torch.randn(2, 3, 4, 24, device=device), nn.Linear(24, 24, device=device)
    block, theirs = lively_block(sublayer, 24, device), v4.DeepseekV4HyperConnection(config).to(device)
    theirs.load_state_dict({name: getattr(block, name) for name in ("fn", "base", "scale")})
    post, comb, mixed = theirs(x)
    torch.testing.assert_close(block(x), post.unsqueeze(-1) * sublayer(mixed).unsqueeze(-2) + comb.mT @ x)

    head, their_head = nnkit.MHCHead(24, device=device), v4.DeepseekV4HyperHead(config).to(device)
    nn.init.ones_(head.scale)
    their_head.load_state_dict({f"hc_{name}": value for name, value in head.state_dict().items()})
    torch.testing.assert_close(head(x), their_head(x))


@pytest.mark.tilelang
def test_comb_contracts_its_first_index(backend, device):
    x, comb = torch.randn(4, 8, device=device), torch.zeros(4, 4, device=device)
    comb[0, 1] = 1
    out = ops.mhc_post(torch.randn(8, device=device), x, torch.zeros(4, device=device), comb)
    assert torch.equal(out[1], x[0]) and not out[[0, 2, 3]].any()


@pytest.mark.tilelang
def test_the_mixed_streams_reach_the_output(backend, device):
    block, x = nnkit.MHCBlock(nn.Identity(), 8, device=device), torch.randn(3, 4, 8, device=device)
    before = block(x)
    before.backward(torch.randn_like(before))
    assert block.base.grad[8:].abs().max() > 1e-2
    with torch.no_grad():
        block.base[9] += 3
    assert (block(x) - before).abs().max() > 0.1


@pytest.mark.parametrize("iters", [1, 20])
@pytest.mark.parametrize(("streams", "eps"), [(4, 1e-6), (3, 0.0)])
@pytest.mark.tilelang
def test_sinkhorn_of_extreme_logits(iters, streams, eps, backend, device):
    logits = 30 * torch.randn(16, streams, streams, device=device).sign()
    assert_matches_definition(CASES["mhc_sinkhorn"], {"logits": logits, "iters": iters, "eps": eps})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.tilelang
def test_fn_keeps_more_bits_than_bfloat16(dtype, backend, device):
    # The two halves of fn differ by one TF32 step, which bfloat16 would round away.
    x, fn = torch.ones(4, 64, device=device, dtype=dtype), torch.ones(24, 256, device=device)
    fn[:, ::2] = -1
    fn[:, 1::2] += 2**-10
    pre = ops.mhc_coefficients(x, fn, torch.ones(3, device=device), torch.zeros(24, device=device))[0]
    torch.testing.assert_close(pre, torch.full_like(pre, 128 * 2**-10).sigmoid(), rtol=0, atol=1e-5)


def test_float32_streams_follow_the_matmul_precision(triton_backend, device, request):
    from nnkit.kernels.triton.mhc.products import precision

    case = CASES["mhc_block"]
    arguments = case.inputs(Maker((9,), torch.float32, device), **case.example)
    exact = run(case, case.op, arguments)
    assert precision(arguments["x"]) == "ieee"
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert precision(arguments["x"]) == "tf32"
    torch.testing.assert_close(run(case, case.op, arguments).tensors, exact.tensors, rtol=2e-2, atol=5e-2)


@pytest.mark.tilelang
def test_zero_streams_and_a_tiny_norm_eps_stay_finite(backend, device):
    block = lively_block(nn.Identity(), 8, device, norm_eps=1e-20)
    x = torch.zeros(3, 4, 8, device=device, requires_grad=True)
    block(x).backward(torch.randn_like(x))
    assert all(tensor.grad.isfinite().all() for tensor in (x, *block.parameters()))


@pytest.mark.tilelang(narrow=True)
def test_a_nan_stays_in_its_token(backend, device):
    block, x = lively_block(nn.Identity(), 16, device), torch.randn(5, 4, 16, device=device).bfloat16()
    clean = block(x)
    x[2, 1, 3] = torch.nan
    spoilt = block(x)
    assert spoilt[2].isnan().all()
    assert_same_bits(spoilt[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


class Attention(nn.Module):
    def forward(self, x, factor, *, shift):
        return x * factor + shift, "cache", x.sum()


@pytest.mark.tilelang
def test_extra_arguments_and_outputs_pass_through(backend, device):
    block, x = lively_block(Attention(), 8, device), torch.randn(3, 4, 8, device=device, requires_grad=True)
    out, cache, total = block(x, 2.0, shift=1.0)
    parameters = (block.fn, block.scale, block.base)
    expected = functional.mhc_block(x, *parameters, lambda u: Attention()(u, 2.0, shift=1.0))
    assert cache == "cache"
    torch.testing.assert_close((out, total), (expected[0], expected[2]))
    # A loss on an extra output alone never reaches the update.
    torch.testing.assert_close(
        torch.autograd.grad(total, (x, *parameters)), torch.autograd.grad(expected[2], (x, *parameters))
    )


@pytest.mark.tilelang
def test_the_sublayer_may_work_in_place_or_ignore_its_input(backend, device):
    case = CASES["mhc_block"]
    arguments = case.inputs(Maker((3,), torch.float32, device), **case.example)
    for sublayer in (torch.relu_, torch.ones_like):
        assert_matches_definition(case, arguments | {"sublayer": sublayer})


def test_the_stream_keeps_its_dtype_under_autocast(backend, device):
    block, x = lively_block(nn.Linear(8, 8, device=device), 8, device), torch.randn(3, 4, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        out = block(x)
    out.backward(torch.randn_like(out))
    assert out.dtype == block.sublayer.weight.grad.dtype == torch.float32
    torch.testing.assert_close(out, block(x), rtol=0, atol=0.05)


def test_a_graph_break_in_the_sublayer(backend, device):
    case = CASES["mhc_block"]
    arguments = case.inputs(Maker((3,), torch.float32, device), **case.example)
    torch.compiler.reset()
    compiled = torch.compile(lambda **arguments: case.op(**arguments), backend="aot_eager")
    assert_matches_definition(case, arguments | {"sublayer": torch.compiler.disable(lambda u: u.sin())}, compiled)


def test_a_misfit_is_named(backend, device):
    x = torch.randn(3, 4, 8, device=device)
    with pytest.raises(ValueError, match=r"sublayer's output: expected shape \[3, 8\], got \[3, 5\]"):
        nnkit.MHCBlock(nn.Linear(8, 5, device=device), 8, device=device)(x)
    with pytest.raises(ValueError, match=r"x: expected shape \[..., 4, 8\], got \[3, 8\]"):
        nnkit.MHCBlock(nn.Identity(), 8, device=device)(x[:, 0])


def test_limits_of_the_kernels(triton_backend, device):
    with pytest.raises(ValueError, match="up to 8 streams, got 9"):
        ops.mhc_expand(torch.ones(2, device=device), 9)
    with pytest.raises(ValueError, match="up to 64 Sinkhorn rounds, got 65"):
        ops.mhc_sinkhorn(torch.ones(2, 2, device=device), 65)


@pytest.mark.parametrize("streams", [1, 2, 4, 8])
def test_identity_init_starts_as_a_plain_residual(streams, backend, device):
    sublayers = [nn.Linear(8, 8, device=device) for _ in range(2)]
    x = plain = torch.randn(3, 8, device=device)
    x = nnkit.MHCExpand(streams)(x)
    for sublayer in sublayers:
        x = nnkit.MHCBlock(sublayer, 8, streams=streams, init="identity", device=device)(x)
        plain = plain + sublayer(plain)
    torch.testing.assert_close(x, plain.unsqueeze(1).expand_as(x), rtol=1e-5, atol=1e-5)


def test_identity_init_is_within_a_rounding_step_in_bfloat16(backend, device):
    x = torch.randn(3, 64, device=device, dtype=torch.bfloat16)
    out = nnkit.MHCBlock(nn.Tanh(), 64, init="identity", device=device)(nnkit.MHCExpand()(x))
    torch.testing.assert_close(out, (x + x.tanh()).unsqueeze(1).expand_as(out), rtol=2**-7, atol=0)


def test_identity_init_refuses_an_eps_above_a_streams_share():
    with pytest.raises(ValueError, match=r"eps: expected a number in \[0, 0.1\)"):
        nnkit.MHCBlock(nn.Tanh(), 8, eps=0.2, init="identity")


def test_training_separates_the_streams_after_identity_init():
    blocks = [nnkit.MHCBlock(nn.Linear(8, 8), 8, init="identity") for _ in range(3)]
    model, x, target = nn.Sequential(nnkit.MHCExpand(), *blocks), torch.randn(16, 8), torch.randn(16, 8)
    # Adam at first follows only the gradients' signs, so it is the harder case.
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        (model(x).mean(-2) - target).square().mean().backward()
        optimizer.step()
    streams = model(x).transpose(0, 1).flatten(1)
    assert torch.pdist(streams).min() > 1e-2


@pytest.mark.parametrize(("tokens", "width"), [(70, 24), (3, 1100)])
def test_a_block_mixes_by_the_pre_that_it_keeps_and_infers_to_the_same_bits(tokens, width, triton_backend, device):
    arguments = CASES["mhc_coefficients"].inputs(Maker((tokens,), torch.float32, device), 4, width, iters=2)
    seen = []
    trained = ops.mhc_block(**arguments, sublayer=lambda mixed: seen.append(mixed) or mixed)
    assert_same_bits(seen, ops.mhc_pre_apply_mix(arguments["x"], ops.mhc_coefficients(**arguments)[0]))
    with torch.no_grad():
        assert_same_bits(ops.mhc_block(**arguments, sublayer=lambda mixed: mixed), trained)
