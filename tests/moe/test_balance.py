"""Load counts, the bias update, load statistics and the sequence-wise balance loss."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import nnkit
from nnkit import ExpertLoad, Router, Routing, balance_experts
from nnkit.functional.moe.moe_topk_gate import expert_scores

# The interpreter's NumPy warns of each infinity and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(triton|numpy)")


class Layer(nn.Module):
    """A router, and a parameter after it that keeps a backward going when the router is frozen."""

    def __init__(self, device, frozen=False, **settings):
        super().__init__()
        self.gate = Router(8, 4, 2, device=device, **settings).requires_grad_(not frozen)
        self.out = nn.Parameter(torch.randn(2, 8, device=device))

    def forward(self, x, out=None):
        return (self.gate(x).weights @ (self.out if out is None else out)).sin()


@torch.no_grad()
def chosen(router, *batches, **arguments):
    indices = torch.cat([router(x, **arguments).indices.flatten() for x in batches])
    return indices[indices >= 0].bincount(minlength=router.num_experts).tolist()


def compiled(function, device):
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=compiler)


def checkpointed(function, reentrant=False):
    return lambda *arguments: checkpoint(function, *arguments, use_reentrant=reentrant)


WRAPPERS = {
    "plain": lambda layer, device: layer,
    "checkpoint": lambda layer, device: checkpointed(layer),
    "reentrant": lambda layer, device: checkpointed(layer, reentrant=True),
    "nested": lambda layer, device: checkpointed(checkpointed(layer)),
    "checkpoint inside reentrant": lambda layer, device: checkpointed(checkpointed(layer), reentrant=True),
    "reentrant inside checkpoint": lambda layer, device: checkpointed(checkpointed(layer, reentrant=True)),
    "compiled": compiled,
    "checkpoint inside compile": lambda layer, device: compiled(checkpointed(layer), device),
    "compile inside checkpoint": lambda layer, device: checkpointed(compiled(layer, device)),
}


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_training_pass_counts_once(backend, device, wrapper, frozen):
    torch.compiler.reset()
    layer, batches = Layer(device, frozen), torch.randn(3, 8, 8, device=device).unbind()
    run = partial(lambda call, x: call(x, layer.out), WRAPPERS[wrapper](layer, device))
    run(batches[0]).sum().backward()
    assert layer.gate.expert_counts.sum() == 16
    # Two passes in flight, as in a pipeline.
    for loss in [run(x).sum() for x in batches[1:]]:
        loss.backward()
    assert layer.gate.expert_counts.tolist() == chosen(layer.gate, *batches)


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_offloading_loses_no_pass(device, wrapper, frozen):
    torch.compiler.reset()
    layer, x = copy.deepcopy(Layer(device, frozen)), torch.randn(8, 8, device=device)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.device, x.to("cpu", copy=True)), lambda x: x[1].to(x[0])
    ):
        WRAPPERS[wrapper](layer, device)(x, layer.out.clone()).sum().backward()
    assert layer.gate.expert_counts.tolist() == chosen(layer.gate, x)


def test_routers_share_a_compiled_graph_and_count_apart(device):
    torch.compiler.reset()
    layers, x = [Layer(device) for _ in range(3)], torch.randn(8, 8, device=device)
    compiled(layers[0], device)(x).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for layer in layers[1:]:
            compiled(layer, device)(x).sum().backward()
    assert [layer.gate.expert_counts.tolist() for layer in layers] == [chosen(layer.gate, x) for layer in layers]


@pytest.mark.parametrize("wrapper", ["plain", "compiled"])
@pytest.mark.parametrize("settings", [{}, {"frozen": True}, {"scoring": "sigmoid"}], ids=str)
def test_a_token_that_is_not_finite_is_no_load(backend, device, wrapper, settings):
    torch.compiler.reset()
    layer, x = Layer(device, **settings), torch.randn(8, 8, device=device)
    x[5], x[6, 0], x[7, 3] = math.nan, math.inf, math.nan
    run = WRAPPERS[wrapper](layer, device)
    run(x * math.nan).sum().backward()
    assert balance_experts(layer)["gate"].max_violation.isnan() and not layer.gate.e_score_correction_bias.any()
    run(x).sum().backward()
    assert layer.gate.expert_counts.tolist() == chosen(layer.gate, x[:5])


@pytest.mark.parametrize("route", ["assigned", "swapped in"])
def test_a_bias_from_a_bfloat16_export_still_moves(route, device):
    router = Router(8, 4, 2, device="meta" if route == "assigned" else device)
    export = {"weight": torch.randn(4, 8), "e_score_correction_bias": torch.full((4,), 7.0)}
    export = {name: tensor.to(device, torch.bfloat16) for name, tensor in export.items()}
    if route == "assigned":
        router.load_state_dict(export, assign=True)
    else:
        router.e_score_correction_bias = export["e_score_correction_bias"]
    for _ in range(100):
        router.expert_counts[0] = 5
        balance_experts(router)
    assert router.e_score_correction_bias.tolist() == pytest.approx([6.9, 7.1, 7.1, 7.1], abs=1e-4)


def test_indices_may_be_renumbered_in_place(backend, device):
    router, x = Router(8, 4, 2, device=device), torch.randn(8, 8, device=device)
    expected = torch.autograd.grad(router.eval()(x).weights.square().sum(), router.weight)
    _, weights, indices = router.train()(x)
    indices -= 2
    torch.testing.assert_close(torch.autograd.grad(weights.square().sum(), router.weight), expected)
    assert router.expert_counts.tolist() == chosen(router, x)
    router.load_state_dict(router.state_dict())
    assert not router.expert_counts.any()


def test_a_refused_pass_is_no_load():
    moe = nnkit.MoE(16, 8, 4, 2).requires_grad_(False)
    with pytest.raises(TypeError, match="x: expected gate_up_proj's dtype"):
        moe(torch.randn(5, 16).bfloat16())
    assert not moe.gate.expert_counts.any()


def test_an_exported_16_bit_router_keeps_its_gradient():
    router, x = Router(8, 4, 2, dtype=torch.bfloat16), torch.randn(8, 8, dtype=torch.bfloat16)
    exported = torch.export.export(router, (x,)).module()
    grads = [torch.autograd.grad(each(x)[1].square().sum(), each.weight) for each in (exported, router)]
    torch.testing.assert_close(*grads)


def test_torch_func_takes_the_definition(device):
    router, x = Router(8, 4, 2, device=device), torch.randn(3, 5, 8, device=device)
    torch.testing.assert_close(torch.func.vmap(lambda x: router(x).weights)(x), router(x).weights)
    with nnkit.use_backend("triton"), pytest.raises(ValueError, match=r"do not run under torch\.func"):
        torch.func.vmap(router)(x)


def test_a_router_used_twice_in_a_compiled_graph_counts_twice(backend, device):
    torch.compiler.reset()
    layer, (x, y) = Layer(device), torch.randn(2, 8, 8, device=device)
    compiled(lambda: layer(x) + layer(y), device)().sum().backward()
    assert layer.gate.expert_counts.tolist() == chosen(layer.gate, x, y)


@pytest.mark.parametrize("frozen", [False, True])
def test_evaluation_and_recomputation_are_no_load(backend, device, frozen):
    layer, x = Layer(device, frozen), torch.randn(8, 8, device=device)
    checkpointed(layer)(x).sum().backward()
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            layer(x)
    layer.eval()(x).sum().backward()
    assert layer.gate.expert_counts.sum() == 16


def test_a_stack_that_recomputes_counts_once(backend, device):
    layers = [Layer(device) for _ in range(2)]
    blocks = [nnkit.MHCBlock(layer, 8, streams=2, sinkhorn_iters=1, device=device) for layer in layers]
    stack = nnkit.MHCStack(blocks, recompute=2)
    stack(torch.randn(8, 2, 8, device=device)).sum().backward()
    assert [load.counts.sum() for load in balance_experts(stack).values()] == [16, 16]


def test_masked_tokens_and_empty_slots_are_no_load(backend, device):
    router, x = Router(8, 4, 2, device=device), torch.randn(3, 8, device=device)
    indices, mask = torch.tensor([[3, -1], [0, 1], [3, 2]], device=device), torch.tensor([1, 0, 1], device=device) > 0
    router(x, indices=indices, mask=mask).weights.sum().backward()
    router(x[:0]).weights.sum().backward()
    router(x[0], indices=indices[0]).weights.mul_(2).sum().backward()
    assert router.expert_counts.tolist() == [0, 0, 1, 3]


def test_the_bias_moves_towards_the_idle_experts_exactly(device):
    router = Router(8, 4, 2, device=device).bfloat16()
    counts = [2**40 + offset for offset in (1, 0, -2, 1)]
    router.expert_counts += torch.tensor(counts, device=device)
    assert balance_experts(router, 0.25)[""].counts.tolist() == counts
    assert router.e_score_correction_bias.tolist() == [-0.25, 0, 0.25, -0.25]
    assert balance_experts(router, 0.25)[""].counts.tolist() == [0] * 4
    assert router.e_score_correction_bias.tolist() == [-0.25, 0, 0.25, -0.25]


def test_a_model_with_shared_hashed_and_unlike_routers(device):
    first, wide, hashed = (Router(8, n, 2, hash_vocab_size=v, device=device) for n, v in [(4, None), (6, None), (4, 9)])
    model = nn.ModuleDict({"first": first, "wide": wide, "hashed": hashed, "again": first})
    for rate in (0, 1):
        for router in (first, wide, hashed):
            router.expert_counts[0] = 5
        loads = balance_experts(model, rate)
        assert [(name, load.idle) for name, load in loads.items()] == [("first", 3), ("wide", 5), ("hashed", 3)]
        assert first.e_score_correction_bias.tolist() == [-rate, rate, rate, rate]
        assert wide.e_score_correction_bias[0] == -rate and not hashed.expert_counts.any()


def test_balancing_evens_out_a_skewed_router():
    router, x = Router(96, 4, 2), torch.randn(256, 96) + 1
    violations = []
    for _ in range(150):
        router(x).weights.sum().backward()
        violations.append(balance_experts(router)[""].max_violation)
    assert violations[0] > 0.2 and violations[-1] < 0.05


def test_statistics(device):
    load = ExpertLoad(torch.tensor([[3, 3, 3, 3], [8, 0, 0, 0], [0, 2, 2, 0], [0, 0, 0, 0]], device=device))
    assert load.max_violation.tolist() == pytest.approx([0, 3, 1, math.nan], nan_ok=True)
    assert load.idle.tolist() == [0, 3, 2, 4]
    assert load.entropy.tolist() == pytest.approx([1, 0, 0.5, math.nan], nan_ok=True)
    assert ExpertLoad(torch.tensor([5])).entropy == 1 and ExpertLoad(torch.tensor([0])).entropy.isnan()


def test_counts_are_not_state_and_follow_the_module(device):
    router = Router(8, 4, 2)
    router.expert_counts += 2**24 + 1
    router.to(device, torch.bfloat16)
    for twin in (router, copy.deepcopy(router), pickle.loads(pickle.dumps(router))):
        assert (twin.expert_counts.tolist(), twin.expert_counts.device) == ([2**24 + 1] * 4, device)
    state = router.state_dict()
    assert list(state) == ["weight", "e_score_correction_bias"]

    emptied, assigned = Router(8, 4, 2, device="meta").to_empty(device=device), Router(8, 4, 2, device="meta")
    assigned.load_state_dict(state, assign=True)
    released = copy.deepcopy(router)
    del released.expert_counts
    router.reset_parameters()
    for fresh in (emptied, assigned, pickle.loads(pickle.dumps(released)), router):
        assert (fresh.expert_counts.tolist(), fresh.expert_counts.device) == ([0] * 4, device)


@pytest.mark.parametrize("wrapper", ["plain", "compiled", "checkpoint inside compile"])
def test_counts_follow_tensors_that_a_loader_swapped_in(device, wrapper):
    torch.compiler.reset()
    layer = Layer(device)
    layer.gate = Router(8, 4, 2, device="meta")
    layer.gate.weight = nn.Parameter(torch.randn(4, 8, device=device))
    layer.gate.e_score_correction_bias = torch.zeros(4, device=device)
    run = WRAPPERS[wrapper](layer.train() if "checkpoint" in wrapper else layer, device)
    for _ in range(2):
        run(torch.randn(8, 8, device=device)).sum().backward()
    assert layer.gate.expert_counts.sum() == 32


@pytest.mark.parametrize("frozen", [False, True])
def test_tracing_is_no_load(frozen):
    layer, x = Layer("cpu", frozen), torch.randn(8, 8)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        layer(mode.from_tensor(x))
    exported = torch.export.export(layer, (x,))
    assert "nnkit" not in str(exported.graph) and not layer.gate.expert_counts.any()


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
def test_a_cuda_graph_counts_and_balances_on_each_replay(backend, device, frozen):
    layer, x = Layer(device, frozen), torch.randn(64, 8, device=device)

    def step():
        layer(x).sum().backward()
        load = balance_experts(layer, 0.01)["gate"]
        return load.counts, load.max_violation, load.entropy, layer.gate.balance_loss(layer.gate(x[:0])).detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        counts = step()[0]
    for _ in range(3):
        expected, before = chosen(layer.gate, x.normal_()), layer.gate.e_score_correction_bias.clone()
        graph.replay()
        assert counts.tolist() == expected
        torch.testing.assert_close(layer.gate.e_score_correction_bias, before + 0.01 * (32 - counts).sign())


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_count_each_pass(device):
    torch.compiler.reset()
    layer, batches = Layer(device), torch.randn(5, 64, 8, device=device)
    run = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for x in batches:
        run(x).sum().backward()
        layer.zero_grad()
    assert layer.gate.expert_counts.tolist() == chosen(layer.gate, *batches)


def test_the_balance_loss_of_a_worked_example(device):
    router = Router(8, 4, 1, scoring="sigmoid", device=device)
    logits = torch.tensor([[0.8, 0.4, 0.2, 0.2], [0.2, 0.4, 0.1, 0.1]], device=device).logit()
    routing = Routing(logits, None, torch.tensor([[2], [1]], device=device))
    # P = (3, 3, 1, 1)/8. The chosen experts give f = (0, 2, 2, 0), and the best scores (2, 2, 0, 0).
    assert router.balance_loss(routing).item() == pytest.approx(1.0)
    assert router.balance_loss(routing, unbiased=True).item() == pytest.approx(1.5)


@pytest.mark.parametrize("scoring", ["sqrtsoftplus", "sigmoid", "softmax"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_the_balance_loss_is_that_of_each_sequence_alone(device, scoring, unbiased):
    router, lengths = Router(8, 6, 2, scoring=scoring, device=device), [7, 0, 3]
    mask = torch.arange(7, device=device) < torch.tensor(lengths, device=device).unsqueeze(1)
    logits = torch.randn(3, 7, 6, device=device).where(mask.unsqueeze(-1), math.nan).requires_grad_()
    bias = torch.randn(6, device=device)
    routing = Routing(logits, *nnkit.ops.moe_topk_gate(logits, 2, scoring=scoring, bias=bias, mask=mask))

    def alone(sequence):
        scores = expert_scores(logits[sequence, : lengths[sequence]], scoring)
        indices = scores.topk(2).indices if unbiased else routing.indices[sequence, : lengths[sequence]]
        loads = indices.flatten().bincount(minlength=6) * 6 / indices.numel()
        return loads @ (scores / scores.sum(1, keepdim=True)).mean(0)

    losses = [router.balance_loss(routing, unbiased=unbiased), (alone(0) + alone(2)) / 2]
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, logits)) for loss in losses])


@pytest.mark.parametrize("tokens", [(0,), (0, 3), (3, 0)])
def test_the_balance_loss_of_no_tokens_is_0(device, tokens):
    router = Router(8, 4, 2, device=device)
    loss = router.balance_loss(router(torch.randn(*tokens, 8, device=device)))
    loss.backward()
    assert loss == 0 and not router.weight.grad.any()


def test_the_balance_loss_compiles_and_is_no_load(backend, device):
    torch.compiler.reset()
    router, x = Router(8, 4, 2, device=device), torch.randn(2, 5, 8, device=device)

    def loss():
        routing = router(x)
        return router.balance_loss(routing) + routing.weights.square().sum()

    losses = [function() for function in (loss, compiled(loss, device))]
    torch.testing.assert_close(*[(each, *torch.autograd.grad(each, router.weight)) for each in losses])
    assert router.expert_counts.sum() == 40


def test_mistakes_are_refused_before_anything_changes():
    router = Router(8, 4, 2)
    router.expert_counts += 1
    for call, message in [
        (lambda: balance_experts([router]), "model: expected an nn.Module"),
        (lambda: balance_experts(nn.Linear(1, 1)), "model: expected it to hold a Router"),
        (lambda: balance_experts(router, -1e-3), "rate: expected"),
        (lambda: balance_experts(router, math.nan), "rate: expected"),
        (lambda: router.balance_loss(torch.ones(3, 4)), "routing: expected a Routing"),
        (lambda: router.balance_loss(router.eval()(torch.ones(8))), r"routing.logits: expected shape \[..., sequence"),
        (lambda: router.balance_loss(Router(8, 5, 2)(torch.ones(3, 8))), "routing.logits: expected shape"),
        (lambda: router.balance_loss(Router(8, 4, 3)(torch.ones(3, 8))), "routing.indices: expected shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert router.expert_counts.tolist() == [1] * 4
