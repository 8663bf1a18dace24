"""How the indexer learns. `tests/every_module` checks its gradients against a plain reference."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nnkit
from nnkit.functional.attention.shares import attention_shares
from tests.attention.layers import WIDTH, assert_close, gradients, small_layer


def step(layer, x, call=None, weight=1.0):
    (weight * (call or layer)(x).square().mean()).backward()
    return gradients(layer)


@pytest.mark.parametrize("dense", [False, True])
def test_the_loss_moves_the_whole_indexer_and_nothing_else(dense, device):
    layer, x = small_layer(device, dense=dense), torch.randn(2, 21, WIDTH, device=device)
    learning = step(layer, x)
    assert len(learning) == len([*layer.parameters()]) and all(each.any() for each in learning.values())
    assert layer.indexer_loss > 0
    layer.indexer.requires_grad_(False)
    with mock.patch("nnkit.modules._indexer._losses", side_effect=AssertionError("a frozen indexer has no loss")):
        frozen = step(layer, x)
    assert len(learning) - len(frozen) == 6
    torch.testing.assert_close(frozen, {name: learning[name] for name in frozen}, rtol=0, atol=0)


@pytest.mark.parametrize("dense", [False, True])
def test_the_indexer_warms_up_in_a_frozen_model(dense, device):
    layer, x = small_layer(device, dense=dense), torch.randn(2, 30, WIDTH, device=device)
    layer.requires_grad_(False).indexer.requires_grad_()
    optimizer, losses = torch.optim.Adam(layer.indexer.parameters(), 0.02), []
    for _ in range(25):
        layer(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(layer.indexer_loss)
    assert losses[-1] < 0.7 * losses[0]


def test_accumulation_and_loss_scaling_reach_the_indexer(device):
    layer, x = small_layer(device), torch.randn(4, 21, WIDTH, device=device)
    whole, parts = step(layer, x), [step(layer, part, weight=len(part) / 4 * 1024) for part in x.split([1, 3])]
    assert_close({name: (parts[0][name] + parts[1][name]) / 1024 for name in whole}, whole)


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_passes_each_keep_their_own_choice(reentrant, backend, device):
    layer, both = small_layer(device), torch.randn(2, 13, WIDTH, device=device, requires_grad=True)
    results = []
    for call in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        for out in [call(x) for x in (both[:1], both[1:])]:
            out.square().sum().backward()
        results.append(gradients(layer))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(results[1]) == len([*layer.parameters()])


def test_a_compiled_checkpoint_trains_the_indexer(device):
    layer, x = small_layer(device), torch.randn(1, 13, WIDTH, device=device)
    call = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    assert_close((step(layer, x, call), layer.indexer_loss), (step(layer, x), layer.indexer_loss))


def test_the_dense_loss_is_the_same_in_chunks(backend, device, monkeypatch):
    layer, x = small_layer(device, dense=True), torch.randn(1, 14, WIDTH, device=device)
    whole = step(layer, x), layer.indexer_loss
    monkeypatch.setattr("nnkit.modules._indexer._DENSE_PAIRS", 15)
    assert_close((step(layer, x), layer.indexer_loss), whole)


def test_a_head_that_attends_only_to_its_window_adds_nothing_to_the_target(backend, device):
    kv = torch.eye(3, 16, device=device)
    q, entries = torch.stack([kv[0] * 3, kv[1] * 9 + kv[2] * 400]).unsqueeze(0), torch.tensor([[0, 1]], device=device)
    window = {"ranges": torch.tensor([[[2, 3]]], device=device), "max_range": 1}
    lse = nnkit.ops.sparse_attention(q, kv, entries, **window, return_lse=True)[1]
    assert_close(attention_shares(q, kv, entries, lse)[0], (q[0, 0] @ kv.T / 4).softmax(0)[:2])


PAIRS, SYMBOLS, GAP, STEPS = 16, 16, 4, 300


def copying_task(batch, device):
    """Blocks that each hold a key and its value, a gap as long as the window, and then each key alone."""
    keys = torch.rand(batch, SYMBOLS, device=device).argsort()[:, :PAIRS]
    values, asked = torch.randint_like(keys, SYMBOLS), torch.randint_like(keys, PAIRS)
    told = nn.functional.one_hot(keys, 3 * SYMBOLS) + nn.functional.one_hot(values + SYMBOLS, 3 * SYMBOLS)
    questions = nn.functional.one_hot(keys.gather(1, asked) + 2 * SYMBOLS, 3 * SYMBOLS)
    x = torch.cat([told.repeat_interleave(4, 1), 0 * told[:, :GAP], questions], 1)
    return 7.0 * x, asked, values.gather(1, asked)


def learn_to_copy(frozen, device):
    """The share of questions for which an entry with the answer is chosen, and the share of right answers."""
    torch.manual_seed(0)
    sizes = {"head_dim": 32, "rope_dim": 0, "q_lora_rank": 32, "o_groups": 1, "o_lora_rank": 32, "window": GAP}
    layer = nnkit.CompressedAttention(3 * SYMBOLS, 1, **sizes, index_heads=4, index_dim=32, index_topk=2, device=device)
    layer.indexer.requires_grad_(not frozen)
    optimizer = torch.optim.Adam(layer.parameters(), 0.004)
    for step in range(STEPS):
        layer.dense = step < 0.8 * STEPS
        x, _, answers = copying_task(16, device)
        nn.functional.cross_entropy(layer(x)[:, -PAIRS:].mT, answers).backward()
        optimizer.step()
        optimizer.zero_grad()
    x, asked, answers = copying_task(32, device)
    with mock.patch("nnkit.ops.sparse_attention", wraps=nnkit.ops.sparse_attention) as attend:
        guesses = layer(x)[:, -PAIRS:].argmax(-1)
    # An entry also pools the block before its own.
    ahead = attend.call_args.args[2][:, -PAIRS:] - asked.unsqueeze(-1)
    return ((ahead == 0) | (ahead == 1)).any(-1).float().mean().item(), (guesses == answers).float().mean().item()


def test_only_a_trained_indexer_finds_an_answer_outside_the_window(device):
    trained, frozen = learn_to_copy(False, device), learn_to_copy(True, device)
    print(f"chosen and answered: {trained} when trained, {frozen} when frozen")
    assert min(trained) > 0.9 and max(frozen) < 0.4
