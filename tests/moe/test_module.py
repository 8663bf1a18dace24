import math

import pytest
import torch
from torch.nn import functional as F

import nnkit
from nnkit import MoE
from nnkit.functional import moe_experts
from nnkit.functional.moe import grouped as _grouped

EXPERTS = 4


@pytest.fixture
def grouped_mm_calls(monkeypatch):
    """Sends bfloat16 to grouped_mm on a CPU too, and puts NaN wherever it need not write."""
    calls, grouped_mm = [], F.grouped_mm

    def poisoned(a, b, *, offs):
        assert a.data_ptr() % 16 == 0 and b.data_ptr() % 16 == 0
        calls.append(b.ndim)
        out = grouped_mm(a, b, offs=offs)
        if b.ndim == 3:
            out[offs[-1] :] = math.nan
        else:
            out[offs.diff(prepend=offs.new_zeros(1)) == 0] = math.nan
        return out

    monkeypatch.setattr(_grouped, "_has_grouped_kernel", lambda rows: rows.dtype == torch.bfloat16)
    monkeypatch.setattr(F, "grouped_mm", poisoned)
    return calls


def expert_inputs(indices, dtype, width=16, size=8):
    def normal(*shape, std=1.0):
        return (std * torch.randn(shape, device=indices.device)).to(dtype).requires_grad_()

    return {
        "x": normal(len(indices), width),
        "gate_up_proj": normal(EXPERTS, 2 * size, width, std=width**-0.5),
        "down_proj": normal(EXPERTS, width, size, std=size**-0.5),
        "weights": normal(*indices.shape),
    }


def every_expert_on_every_token(x, gate_up_proj, down_proj, indices, weights):
    gate, up = torch.einsum("td,end->ten", x, gate_up_proj).chunk(2, -1)
    shares = (weights.unsqueeze(-1) * (indices.unsqueeze(-1) == torch.arange(EXPERTS, device=x.device))).sum(1)
    return torch.einsum("te,ted->td", shares, torch.einsum("ten,edn->ted", F.silu(gate) * up, down_proj))


def with_gradients(y, leaves):
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return y, *torch.autograd.grad(y, list(leaves), upstream)


def check_against_dense(indices, inputs, tolerance):
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in inputs.items()}
    expected = with_gradients(every_expert_on_every_token(indices=indices, **exact), exact.values())
    actual = with_gradients(moe_experts(indices=indices, **inputs), inputs.values())
    for result, truth in zip(actual, expected, strict=True):
        torch.testing.assert_close(result.double(), truth, rtol=0, atol=tolerance * truth.abs().max().item())
        # Empty experts and skipped slots get exact zeros.
        assert not result[truth == 0].any()


LOADS = {
    "an empty expert": [[0]] * 3 + [[2]] * 5,
    "one expert takes all": [[3, 3]] * 9,
    "skipped slots": [[1, -1], [EXPERTS, 0], [-7, 2**32], [2, 1]],
    "nothing routed": [[-1, EXPERTS]] * 3,
    "one row": [[1]],
    "past a tile": [[token % 3, 3] for token in range(301)],
}


@pytest.mark.parametrize("load", LOADS)
def test_the_per_expert_path(device, load):
    indices = torch.tensor(LOADS[load], device=device)
    check_against_dense(indices, expert_inputs(indices, torch.float64, width=7, size=3), 1e-12)


@pytest.mark.parametrize("load", LOADS)
def test_the_grouped_mm_path(device, load, grouped_mm_calls):
    indices = torch.tensor(LOADS[load], device=device)
    check_against_dense(indices, expert_inputs(indices, torch.bfloat16), 3e-2)
    assert sorted(grouped_mm_calls) == [2, 2, 3, 3, 3, 3]


@pytest.mark.parametrize("layout", ["transposed", "misaligned", "strided"])
def test_grouped_mm_takes_weights_in_any_layout(device, layout, grouped_mm_calls):
    rearrange = {
        "transposed": lambda w: w.mT.contiguous().mT,
        "misaligned": lambda w: F.pad(w.flatten(), (1, 0))[1:].view(w.shape),
        "strided": lambda w: w.repeat_interleave(2, -1)[..., ::2],
    }[layout]
    indices = torch.randint(EXPERTS, (9, 2), device=device)
    inputs = {name: rearrange(tensor) for name, tensor in expert_inputs(indices, torch.bfloat16).items()}
    check_against_dense(indices, inputs, 3e-2)
    assert grouped_mm_calls


@pytest.mark.parametrize(("width", "size"), [(12, 8), (16, 3)])
def test_widths_that_grouped_mm_refuses(device, width, size, grouped_mm_calls):
    indices = torch.randint(EXPERTS, (9, 2), device=device)
    check_against_dense(indices, expert_inputs(indices, torch.bfloat16, width, size), 3e-2)
    assert not grouped_mm_calls


def test_what_is_not_routed_is_not_read(device, grouped_mm_calls):
    indices = torch.tensor([[0, 2], [-1, -1], [2, EXPERTS]], device=device)
    inputs = expert_inputs(indices, torch.bfloat16)
    expected = with_gradients(moe_experts(indices=indices, **inputs), inputs.values())
    for tensor in inputs.values():
        tensor.detach()[1] = math.nan
    actual = with_gradients(moe_experts(indices=indices, **inputs), inputs.values())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_tilelang_declines_autocast_on_a_cpu(tilelang_backend):
    indices = torch.tensor([[0, 2]])
    with torch.autocast("cpu"), pytest.raises(ValueError, match="moe_experts: on a CPU the kernels take float32"):
        nnkit.ops.moe_experts(indices=indices, **expert_inputs(indices, torch.float32))


def test_first_and_second_derivatives():
    indices = torch.tensor([[0, 2], [-1, 2], [3, 0]])
    inputs = tuple(expert_inputs(indices, torch.float64, width=3, size=2).values())

    def run(x, gate_up_proj, down_proj, weights):
        return moe_experts(x, gate_up_proj, down_proj, indices, weights, 1.0)

    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def randomized(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(std=0.3)
        else:
            assert name == "gate.tid2eid"
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, : tensor.shape[1]])
    return module


def check_same_layer(ours, theirs, device, **arguments):
    ours.load_state_dict(randomized(theirs).state_dict())
    x = torch.randn(2, 9, 16, device=device, requires_grad=True)
    names = [name for name, _ in theirs.named_parameters()]
    actual, expected = (
        with_gradients(layer.to(device)(x, **arguments), [x, *map(layer.get_parameter, names)])
        for layer in (ours, theirs)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "scoring"), [("hash_moe", "sqrtsoftplus"), ("moe", "sqrtsoftplus"), ("moe", "sigmoid")]
)
@pytest.mark.tilelang
def test_matches_transformers_deepseek_v4(backend, device, kind, scoring):
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = v4.DeepseekV4Config(
        vocab_size=30,
        hidden_size=16,
        moe_intermediate_size=12,
        n_routed_experts=8,
        num_experts_per_tok=3,
        num_hidden_layers=1,
        mlp_layer_types=[kind],
        scoring_func=scoring,
        routed_scaling_factor=1.5,
        swiglu_limit=1.0,
        experts_implementation="eager",
    )
    hashed = {"hash_vocab_size": 30} if kind == "hash_moe" else {}
    ours = MoE(16, 12, 8, 3, limit=1.0, scoring=scoring, route_scale=1.5, **hashed)
    ids = torch.randint(30, (2, 9), device=device)
    check_same_layer(ours, v4.DeepseekV4SparseMoeBlock(config, 0), device, input_ids=ids)


@pytest.mark.parametrize("normalize", [False, True])
def test_matches_transformers_deepseek_v3(backend, device, normalize):
    v3 = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    config = v3.DeepseekV3Config(
        hidden_size=16,
        moe_intermediate_size=12,
        n_routed_experts=16,
        num_experts_per_tok=3,
        n_shared_experts=2,
        n_group=4,
        topk_group=2,
        norm_topk_prob=normalize,
        routed_scaling_factor=2.5,
        experts_implementation="eager",
    )
    routing = {"scoring": "sigmoid", "route_scale": 2.5, "normalize": normalize, "num_groups": 4, "top_groups": 2}
    check_same_layer(MoE(16, 12, 16, 3, shared_experts=2, **routing), v3.DeepseekV3MoE(config), device)


@pytest.mark.parametrize("shared_experts", [0, 1])
def test_padding_visits_only_the_shared_experts_and_replays(device, shared_experts):
    layer = randomized(MoE(16, 8, 8, 2, shared_experts=shared_experts, device=device))
    x, mask = torch.randn(6, 16, device=device), torch.arange(6, device=device) < 4
    y, routing = layer(x, mask=mask, return_routing=True)
    torch.testing.assert_close(y[:4], layer(x[:4]))
    torch.testing.assert_close(y[4:], layer.shared_experts(x[4:]) if shared_experts else torch.zeros_like(x[4:]))
    assert torch.equal(layer(x, indices=routing.indices), y)


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0), (2, 1, 3)])
def test_any_leading_dimensions(device, tokens):
    layer = MoE(16, 8, 8, 2, num_groups=2, top_groups=1, device=device, dtype=torch.bfloat16)
    x = torch.randn(*tokens, 16, device=device, dtype=torch.bfloat16)
    y, routing = layer(x, return_routing=True)
    assert [tensor.shape for tensor in (y, *routing)] == [(*tokens, size) for size in (16, 8, 2, 2)]
    y.sum().backward()
    assert all(parameter.grad.any() == (x.numel() > 0) for parameter in layer.parameters())


def test_the_products_follow_autocast(device):
    layer, x = randomized(MoE(16, 8, 8, 2, device=device)), torch.randn(9, 16, device=device).bfloat16()
    layer.gate.weight.data = layer.gate.weight.data.bfloat16().float()
    with pytest.raises(TypeError, match=r"x: expected gate_up_proj's dtype torch\.float32, got torch\.bfloat16"):
        layer(x)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x.float())
    torch.testing.assert_close(y, layer.bfloat16()(x), rtol=0, atol=0)


def test_compiles_whole(device):
    layer = randomized(MoE(16, 8, 8, 2, limit=1.0, num_groups=4, top_groups=2, device=device))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (7, 33):
        x = torch.randn(tokens, 16, device=device, requires_grad=True)
        actual, expected = (with_gradients(f(x), [x, *layer.parameters()]) for f in (compiled, layer))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("hash_vocab_size", [None, 50])
def test_a_cuda_graph_follows_new_routing(device, hash_vocab_size):
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        pytest.skip("grouped_mm waits for this GPU")
    layer = MoE(64, 32, 8, 2, hash_vocab_size=hash_vocab_size, device=device, dtype=torch.bfloat16)
    x = torch.randn(300, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    ids, upstream = torch.randint(50, (300,), device=device), torch.randn_like(x)

    def run():
        y = layer(x, input_ids=ids, mask=ids > 4)
        return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], upstream)

    graph = torch.cuda.CUDAGraph()
    with nnkit.use_backend("eager"):
        run()
        with torch.cuda.graph(graph):
            captured = run()
        x.detach().normal_()
        ids.random_(50)
        graph.replay()
        torch.testing.assert_close(captured, run(), rtol=2e-2, atol=1e-3)


@pytest.mark.large
def test_more_than_2_to_the_31_routed_elements(device):
    indices = torch.randint(EXPERTS, (270_000, 8), device=device)
    inputs = expert_inputs(indices, torch.bfloat16, width=1024)
    x, weights = inputs["x"], inputs["weights"]
    y = moe_experts(indices=indices, **inputs)
    last = moe_experts(x[-64:], inputs["gate_up_proj"], inputs["down_proj"], indices[-64:], weights[-64:])
    actual, expected = ((out, torch.autograd.grad(out.sum(), x)[0][-64:]) for out in (y[-64:], last))
    for result, truth in zip(actual, expected, strict=True):
        torch.testing.assert_close(result, truth, rtol=0, atol=2e-2 * truth.abs().max().item())


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(4096, 64, 8), (1000, 256, 6), (101, 7, 3), (3, 9, 2), (5, 4, 4)]
)
def test_a_fresh_hash_table_is_even_and_distinct_within_a_token(tokens, experts, top_k, device):
    table = nnkit.Router(8, experts, top_k, hash_vocab_size=tokens, device=device).tid2eid
    loads = table.flatten().bincount(minlength=experts)
    assert len(loads) == experts and loads.max() - loads.min() <= 1 and (table.sort().values.diff() > 0).all()


def test_hash_tables_differ_between_tokens_and_layers_and_follow_the_seed():
    def tables():
        torch.manual_seed(1)
        return [nnkit.Router(8, 64, 8, hash_vocab_size=4096).tid2eid.sort().values for _ in range(2)]

    first, second = tables()
    assert len(torch.cat([first, second]).unique(dim=0)) == 2 * 4096
    assert torch.equal(first, tables()[0])


# Gate and up values, the two routing weights, a row of down_proj and the upstream gradient.
NEAR_FLOAT16_OVERFLOW = {
    "large weights": (100.0, 8.0, 0.01, 2.0**-10),
    "large negative weights": (100.0, -8.0, 0.01, 2.0**-10),
    "small weights under a large gradient": (0.125, 2.0**-10, 256.0, 2.0**10),
}


@pytest.mark.parametrize("name", NEAR_FLOAT16_OVERFLOW)
@pytest.mark.parametrize("tokens", [1, 66])
@pytest.mark.tilelang(narrow=True)
def test_float16_experts_overflow_no_sooner_than_a_plain_loop(name, tokens, backend, device):
    value, weight, down, upstream = NEAR_FLOAT16_OVERFLOW[name]
    indices, width, size = torch.tensor([0, 1], device=device).expand(tokens, 2), 16, 8
    sizes = {
        (tokens, width): 1,
        (2, 2 * size, width): value / width,
        (2, width, size): down / size,
        (tokens, 2): weight,
    }

    def plain(x, gate_up_proj, down_proj, _, weights):
        hidden = [(x @ matrix.T).chunk(2, -1) for matrix in gate_up_proj]
        outputs = [(torch.nn.functional.silu(gate) * up) @ down_proj[e].T for e, (gate, up) in enumerate(hidden)]
        return sum(output * weights[:, e, None] for e, output in enumerate(outputs))

    def results(function, dtype):
        leaves = [
            torch.full(shape, fill, device=device).half().to(dtype).requires_grad_() for shape, fill in sizes.items()
        ]
        out = function(*leaves[:3], indices, leaves[3])
        return [each.double() for each in (out, *torch.autograd.grad(out, leaves, torch.full_like(out, upstream)))]

    exact = results(plain, torch.float64)
    torch.testing.assert_close(results(plain, torch.float16), exact, rtol=0.01, atol=0)
    torch.testing.assert_close(results(nnkit.ops.moe_experts, torch.float16), exact, rtol=0.01, atol=0)
