"""Graphed replays a function as a CUDA graph, and why_not_graphed says when it cannot."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnkit

WIDTH, VOCAB = 32, 50


class Model(nn.Module):
    def __init__(self, **table):
        super().__init__()
        hasher = nnkit.NgramHash(VOCAB, 31, heads=2)
        sizes = {"head_dim": 32, "rope_dim": 8, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "window": 8}
        branches = [
            nnkit.CompressedAttention(WIDTH, 4, **sizes, index_heads=4, index_dim=16, index_topk=4),
            nnkit.MoE(WIDTH, 16, 4, 2, hash_vocab_size=VOCAB),
        ]
        blocks = [nnkit.MHCBlock(nn.Sequential(nnkit.RMSNorm(WIDTH), each), WIDTH) for each in branches]
        engram = nnkit.Engram(WIDTH, hasher.num_rows[0], heads=2, row_width=16, conv=True, **table)
        self.embed, self.expand = nn.Embedding(VOCAB, WIDTH), nnkit.MHCExpand()
        self.stack = nnkit.MHCStack([engram, *blocks], ngram_hash=hasher)
        self.reduce, self.lm_head = nnkit.MHCHead(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens, cache=None):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x = self.stack(self.expand(self.embed(tokens)), input_ids=tokens, cache=cache)
            return self.lm_head(self.reduce(x)).float()


def trainer(model):
    optimizer = nnkit.HybridOptimizer(model, lr=1e-2)

    def step(tokens, targets):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.detach()}

    return step


def test_a_cpu_is_refused():
    with pytest.raises(ValueError, match="device: expected a CUDA device, got cpu"):
        nnkit.Graphed(torch.sin, "cpu")
    assert nnkit.why_not_graphed(Model(), torch.float32) == "expected a model on one CUDA device, got cpu"
    assert "without tensors" in nnkit.why_not_graphed(nn.Identity(), torch.float32)


@pytest.mark.gpu
def test_training_takes_the_same_steps(device):
    model = Model().to(device)
    twin = copy.deepcopy(model)
    assert nnkit.why_not_graphed(model, torch.bfloat16) is None
    plain, graphed = trainer(twin), nnkit.Graphed(trainer(model), device)
    for batch in torch.randint(VOCAB, (5, 2, 17)):
        tokens, targets = batch[:, :-1], batch[:, 1:]
        expected = plain(tokens.to(device), targets.to(device))
        torch.testing.assert_close(graphed(tokens, targets), expected, rtol=0, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_gives_the_same_logits(device):
    model, tokens = Model().to(device).eval(), torch.randint(VOCAB, (2, 14), device=device)
    caches = [model.stack.new_cache(2, max_length=16, dtype=torch.bfloat16) for _ in range(2)]
    for cache in caches:
        model(tokens[:, :5], cache)
    graphed = nnkit.Graphed(lambda token: model(token, caches[0]), device)
    for token in tokens[:, 5:].split(1, 1):
        torch.testing.assert_close(graphed(token), model(token, caches[1]), rtol=0, atol=1e-2)
    torch.testing.assert_close(caches[0].tensors(), caches[1].tensors(), rtol=0, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["device", "cpu", "pinned"])
def test_no_call_runs_twice_and_python_runs_in_only_two(device, place):
    total, seen = torch.zeros(3, device=device), []

    def add(x):
        seen.append(x.device)
        return total.add_(x) * 2

    graphed = nnkit.Graphed(add, "cuda")
    x = torch.zeros(3, device=device if place == "device" else "cpu", pin_memory=place == "pinned")
    results = [graphed(x.fill_(10**power)).clone() for power in range(5)]
    assert [result[0].item() for result in results] == [2, 22, 222, 2222, 22222]
    assert seen == [device] * 2 and x[0] == 10**4


@pytest.mark.gpu
def test_a_function_may_have_no_arguments(device):
    count = torch.zeros((), device=device)
    graphed = nnkit.Graphed(lambda: count.add_(1), device)
    assert [graphed().item() for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.gpu
def test_other_arguments_are_refused_before_anything_changes(device):
    total, x = torch.zeros(3, device=device), torch.ones(3, device=device)
    graphed = nnkit.Graphed(lambda a, b: total.add_(a * b), device)
    for calls in range(1, 4):
        graphed(x, x)
        for arguments, error, message in (
            ((x, x[:1]), ValueError, r"arguments\[1\]: expected shape \[3\], got \[1\]"),
            ((x, x.double()), ValueError, r"arguments\[1\]: expected dtype torch.float32"),
            ((x,), ValueError, "arguments: expected 2, as in the first call, got 1"),
            ((x, x.clone().requires_grad_()), ValueError, "expected a detached tensor"),
            ((x, 1.0), TypeError, "expected a tensor, got float"),
        ):
            with pytest.raises(error, match=message):
                graphed(*arguments)
        assert total.tolist() == [calls] * 3


@pytest.mark.gpu
def test_a_first_call_that_fails_does_not_count(device):
    graphed = nnkit.Graphed(lambda x: x.view(2, 2) + 1, device)
    with pytest.raises(RuntimeError, match="invalid"):
        graphed(torch.zeros(3))
    assert [graphed(torch.full((4,), value)).sum().item() for value in range(3)] == [4, 8, 12]


@pytest.mark.gpu
def test_an_autocast_around_the_calls_leaves_no_stale_weights(device):
    layer, x = nn.Linear(8, 8, bias=False, device=device), torch.ones(1, 8, device=device)
    graphed = nnkit.Graphed(lambda x: layer(x).detach(), device)
    with torch.autocast("cuda", torch.bfloat16):
        graphed(x), graphed(x)
        nn.init.ones_(layer.weight)
        assert graphed(x).tolist() == [[8] * 8]


@pytest.mark.gpu
def test_no_dead_graph_is_left_to_be_collected_during_a_capture(device):
    x, alive = torch.ones(1, device=device), []
    old = nnkit.Graphed(torch.sin, device)
    old(x), old(x)
    old.cycle, dead = old, weakref.ref(old)
    graphed = nnkit.Graphed(lambda x: alive.append(dead() is not None) or x + 1, device)
    gc.disable()
    try:
        del old
        graphed(x), graphed(x)
    finally:
        gc.enable()
    assert alive == [True, False]


@pytest.mark.gpu
def test_what_makes_the_host_wait_is_named(device):
    for table, reason in (({"storage": "host"}, "storage='host'"), ({"sparse": True}, "sparse=True")):
        found = nnkit.why_not_graphed(Model(**table).to(device), torch.bfloat16)
        assert found.startswith("model.stack.layers.0.embed") and reason in found
    model = Model().to(device)
    with nnkit.use_backend("eager"):
        assert "eager experts" in nnkit.why_not_graphed(model, torch.float32)
        is_grouped = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
        assert (nnkit.why_not_graphed(model, torch.bfloat16) is None) == is_grouped
        assert "eager experts" in nnkit.why_not_graphed(nnkit.MoE(12, 16, 4, 2, device=device), torch.bfloat16)
    if nnkit.backend.why_not_on("tilelang", "cuda", device.index) is None:
        with nnkit.use_backend("tilelang"):
            assert "tilelang experts" in nnkit.why_not_graphed(model, torch.float32)
            assert (nnkit.why_not_graphed(model, torch.bfloat16) is None) == is_grouped
    model.lm_head.cpu()
    assert "got cpu and cuda:0" in nnkit.why_not_graphed(model, torch.bfloat16)
