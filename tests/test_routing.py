import math

import pytest
import torch

import nnkit
from nnkit import Router
from nnkit.ops import moe_topk_gate, topk_gate

SCORINGS = ["sqrtsoftplus", "sigmoid", "softmax"]


@pytest.mark.parametrize("logit", [-120.0, -40.5, -39.5, -20.0, 0.0, 100.0])
def test_sqrt_softplus_neither_underflows_nor_overflows(device, logit):
    logits = torch.tensor([logit], device=device, requires_grad=True)
    weight = moe_topk_gate(logits, 1, normalize=False)[0]
    weight.backward()
    root = math.sqrt(math.log1p(math.exp(logit)))
    assert weight.item() == pytest.approx(root, rel=1e-4, abs=0)
    assert logits.grad.item() == pytest.approx(1 / (1 + math.exp(-logit)) / (2 * root), rel=1e-4, abs=0)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_any_finite_logits_give_finite_weights_and_gradients(device, scoring):
    extremes = torch.tensor([-3e38, -1e4, -200, -120, -88, -40, 0, 88, 1e4, 3e38], device=device)
    logits = torch.cartesian_prod(extremes, extremes, extremes).requires_grad_()
    weights = moe_topk_gate(logits, 2, scoring=scoring)[0]
    weights.backward(torch.randn_like(weights))
    assert weights.isfinite().all() and logits.grad.isfinite().all()


def test_ties_go_to_the_lower_index(device):
    scores = torch.tensor([-0.0, 3.0, 0.0, -math.inf, 3.0, -0.0, -math.inf], device=device)
    assert topk_gate(scores, 7).tolist() == [1, 4, 0, 2, 5, 3, 6]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "top_groups": 2}])
def test_a_nan_row_gets_distinct_experts_and_harms_no_other(device, scoring, groups):
    logits = torch.randn(3, 8, device=device)
    expected = moe_topk_gate(logits, 2, scoring=scoring, **groups)
    logits[1] = math.nan
    weights, indices = moe_topk_gate(logits, 2, scoring=scoring, **groups)
    assert indices[1].tolist() == [0, 1] and weights[1].isnan().all()
    assert torch.equal(weights[::2], expected[0][::2]) and torch.equal(indices[::2], expected[1][::2])


def test_the_bias_only_selects(device):
    logits = torch.tensor([0.1, 0.6, 0.3, 0.5], device=device).logit().requires_grad_()
    bias = torch.tensor([1.0, 0, 0, 0], device=device, requires_grad=True)
    weights, indices = moe_topk_gate(logits, 2, scoring="sigmoid", bias=bias, route_scale=7.0)
    weights[0].backward()
    assert indices.tolist() == [0, 1] and weights.tolist() == pytest.approx([1.0, 6.0], rel=1e-5)
    assert bias.grad is None


def test_groups_are_ranked_by_their_best_two(device):
    # The first group has the best expert, and the last the best total.
    logits = torch.tensor([0.9, 0.1, 0.1, 0.1, 0.6, 0.7, 0.6, 0.6, 0.6], device=device).logit()
    # Negative biased scores would lose to excluded experts that were merely zeroed.
    bias = torch.full((9,), -5.0, device=device)
    indices = moe_topk_gate(logits, 3, scoring="sigmoid", bias=bias, num_groups=3, top_groups=1)[1]
    assert indices.tolist() == [5, 4, 3]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
def test_gradients(scoring, normalize):
    logits, bias = torch.randn(3, 6, dtype=torch.float64, requires_grad=True), torch.randn(6)
    settings = {"scoring": scoring, "normalize": normalize, "bias": bias, "route_scale": 1.5}
    assert torch.autograd.gradcheck(lambda logits: nnkit.functional.moe_topk_gate(logits, 3, **settings)[0], logits)


def test_padding_gets_no_gradient_whatever_it_holds(device):
    logits = torch.tensor([[1.0, 2, 3], [math.nan, math.inf, 0]], device=device, requires_grad=True)
    weights, indices = moe_topk_gate(logits, 2, mask=torch.tensor([True, False], device=device))
    weights.backward(torch.randn_like(weights))
    assert indices.tolist() == [[2, 1], [-1, -1]] and weights[1].tolist() == [0, 0]
    assert logits.grad[0].any() and logits.grad[1].tolist() == [0, 0, 0]


def test_replay_keeps_the_experts_and_recomputes_the_weights(device):
    router, x = Router(16, 8, 3, scoring="sigmoid", device=device), torch.randn(2, 16, device=device)
    indices = torch.tensor([[7, 0, 3], [5, -1, 2]], device=device, dtype=torch.int32)
    routing = router(x, indices=indices)
    scores = routing.logits.sigmoid().gather(1, indices.long().clamp(min=0)) * (indices >= 0)
    assert routing.indices.tolist() == indices.tolist()
    torch.testing.assert_close(routing.weights, scores / scores.sum(1, keepdim=True))


def test_a_fresh_hash_table_is_balanced_and_distinct(device):
    router = Router(16, 8, 3, hash_vocab_size=40, device="meta").to_empty(device=device)
    router.reset_parameters()
    indices = router(torch.randn(40, 16, device=device), input_ids=torch.arange(40, device=device)).indices
    assert indices.flatten().bincount().tolist() == [15] * 8
    assert (indices.sort().values.diff() > 0).all()


def test_hash_routing_checks_the_ids_of_live_tokens():
    router, x, ids = Router(16, 8, 2, hash_vocab_size=40), torch.randn(2, 16), torch.tensor([1, -100])
    assert router(x, input_ids=ids, mask=ids >= 0).indices.tolist() == [[2, 3], [-1, -1]]
    with pytest.raises(ValueError, match="input_ids: expected ids from 0 to 39, got -100"):
        router(x, input_ids=ids)
    with pytest.raises(ValueError, match="input_ids: expected the token ids"):
        router(x)


def test_replaying_an_unknown_expert_is_an_error():
    with pytest.raises(ValueError, match="indices: expected ids below"):
        Router(16, 8, 2)(torch.randn(16), indices=torch.tensor([0, 8]))


def test_groups_too_small_for_top_k_are_refused():
    with pytest.raises(ValueError, match="top_groups: expected 2 to 4, got 1"):
        Router(16, 8, 3, num_groups=4, top_groups=1)


def test_the_bias_survives_a_cast(device):
    router = Router(16, 8, 2, device=device)
    router.e_score_correction_bias.fill_(7.001)
    router.to(torch.bfloat16)
    assert router.weight.dtype == torch.bfloat16
    assert router.e_score_correction_bias.tolist() == pytest.approx([7.001] * 8, rel=1e-7)


def test_logits_are_float32_under_autocast_and_in_bfloat16(device):
    router, x = Router(64, 8, 2, device=device, dtype=torch.bfloat16), torch.randn(5, 64, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        logits = router(x).logits
    torch.testing.assert_close(logits, (x.double() @ router.weight.double().T).float())
