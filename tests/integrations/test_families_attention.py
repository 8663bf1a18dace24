"""The latent attention of DeepSeek-V3.2 and both GLMs: packing, memory, the indexer's loss, and what falls back."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import nnkit
from tests.integrations.families import LATENT, assert_same_step, pair, step
from tests.integrations.models import assert_close, tokens, transformers

every_family = pytest.mark.parametrize("family", LATENT)
rotary_families = pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
LENGTHS = [10, 1, 2, 11]


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())


def packed(device):
    """Ids, and the positions that make documents of them."""
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])
    return tokens(device, batch=1, length=len(positions)), positions[None]


def each_alone(model, ids):
    return torch.cat([model(input_ids=part).logits for part in ids.split(LENGTHS, 1)], 1)


@every_family
@pytest.mark.parametrize("arguments", [{}, {"use_cache": False}, {"output_attentions": True}])
def test_packed_documents_equal_each_alone(family, device, arguments):
    (ours, theirs), (ids, positions) = pair(family, device), packed(device)
    assert_close(ours(input_ids=ids, position_ids=positions, **arguments).logits, each_alone(theirs, ids))


@every_family
def test_padding_may_lie_anywhere_in_packed_rows(family, device):
    (ours, theirs), (ids, positions) = pair(family, device), packed(device)
    real = torch.ones(1, ids.shape[1] + 5, dtype=torch.bool, device=device)
    real[0, [0, 5, 12, 13, -1]] = False
    spread = [each.new_zeros(real.shape).masked_scatter(real, each) for each in (ids, positions)]
    logits = ours(input_ids=spread[0], position_ids=spread[1], attention_mask=real.long()).logits
    assert_close(logits[real], each_alone(theirs, ids)[0])


@rotary_families
def test_default_positions_go_on_through_padding(family, device):
    ids = tokens(device)
    ids[0, 4:6] = 0
    assert_same_step(*pair(family, device), ids, attention_mask=(ids != 0).long())


@every_family
@pytest.mark.skipif(not hasattr(transformers.masking_utils, "create_compression_mask"), reason="ignores cu_seq_lens_q")
def test_packing_by_cumulative_lengths_agrees(family, device):
    bounds = torch.tensor([0, *LENGTHS], device=device).cumsum(0).int()
    assert_same_step(*pair(family, device), packed(device)[0], cu_seq_lens_q=bounds, use_cache=False)


@every_family
def test_the_released_widths_agree(family, device):
    """On a GPU they take other tiles than the tiny ones, and the kernels must not decline them."""
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 0 if family == "glm5_next" else 64, "index_head_dim": 128}
    models = pair(family, device, index_topk=18, mlp_layer_types=["dense"] * 2, **widths)
    with nnkit.use_backend("triton" if device.type == "cuda" else "eager"):
        assert_same_step(*models, tokens(device, batch=1, length=30))


@pytest.mark.parametrize("settings", [{"index_kpool_always_select_tail": False}, {"index_kpool": 1}])
def test_other_pools_agree(device, settings):
    # Nothing is rotated, so a repeated token's keys would tie.
    assert_same_step(*pair("glm5_next", device, **settings), torch.arange(1, 25, device=device).view(2, 12))


@every_family
@pytest.mark.parametrize("use_cache", [False, True])
def test_nothing_outside_the_ops_is_length_by_length(family, device, monkeypatch, use_cache):
    (ours, theirs), ids, squares = pair(family, device), tokens(device, length=37), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and sum(size in (37, 38) for size in result.shape) > 1:
                squares.append(func)
            return result

    def first_key(q, keys, weights, topk, **_):
        return q.new_zeros((*q.shape[:2], topk), dtype=torch.int32)

    # The definition scores all pairs of a few tokens at once.
    monkeypatch.setattr(nnkit.ops, "indexer_topk", first_key)
    with Watch():
        ours(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=use_cache)
        assert not squares
        theirs(input_ids=ids, use_cache=use_cache)
        assert squares


@every_family
@pytest.mark.parametrize("dense", [False, True])
def test_the_indexer_learns_the_attention_of_its_choice(family, device, dense):
    """Against the loss written out, with the unpatched model's attention weights as its target."""
    (ours, theirs), ids, seen = pair(family, device), tokens(device), {}
    attention = ours.get_decoder().layers[0].self_attn

    def keep_output(_module, _args, output):
        seen["y"] = output[0]
        output[0].retain_grad()

    attention.register_forward_hook(keep_output)
    attention.indexer.register_forward_hook(lambda _module, _args, choice: seen.update(choice=choice))
    ours(input_ids=ids, labels=ids, output_attentions=dense).loss.backward(retain_graph=True)
    theirs.set_attn_implementation("eager")
    shares = theirs(input_ids=ids, output_attentions=True).attentions[0].detach().sum(1)

    _, pools, rows, (q, keys, weights) = seen["choice"]
    chosen = pools >= 0
    target = shares.gather(-1, rows.flatten(2).long().clamp_min(0)).view(rows.shape).sum(-1) * chosen
    target = target / target.sum(-1, keepdim=True).clamp_min(1e-30)
    scores = (torch.einsum("bshd,bpd->bshp", q, keys).relu() * weights[..., None]).sum(2) / q[0, 0].numel() ** 0.5
    predicted = scores.gather(-1, pools.long().clamp_min(0)).where(chosen, -1e9).log_softmax(-1)
    loss = (-(target * predicted).sum(-1) * seen["y"].grad.norm(dim=-1)).sum()
    parameters = list(attention.indexer.parameters())
    for parameter, expected in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        assert expected.any()
        torch.testing.assert_close(parameter.grad, expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())


@every_family
def test_attention_weights_are_returned_on_request(family, device):
    models, ids = pair(family, device), tokens(device)
    for model in models:
        model.set_attn_implementation("eager")
    ours, theirs = (model(input_ids=ids, output_attentions=True).attentions for model in models)
    assert len(ours) == 2
    assert_close(ours, theirs)


@every_family
def test_dropout_is_left_to_transformers(family, device):
    models, ids, results = pair(family, device, attention_dropout=0.5), tokens(device), []
    with pytest.warns(RuntimeWarning, match="no attention dropout"):
        for model in models:
            torch.manual_seed(0)
            results.append(step(model, ids)[0])
    assert_close(*results)


def test_an_adapter_on_the_absorbed_projection_trains(device):
    peft = pytest.importorskip("peft")
    models, ids = pair("deepseek_v32", device), tokens(device)
    for model in models:
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), model)
    with pytest.warns(RuntimeWarning, match="kv_b_proj has an adapter"):
        assert_same_step(*models, ids)


@rotary_families
@pytest.mark.skipif(hasattr(transformers.masking_utils, "create_compression_mask"), reason="takes no 4-D mask")
def test_a_custom_mask_is_left_to_transformers(family, device):
    with pytest.warns(RuntimeWarning, match="attention_mask.*does not learn"):
        assert_same_step(*pair(family, device), tokens(device), attention_mask=torch.randn(2, 1, 12, 12, device=device))


@rotary_families
def test_routers_count_no_padding_and_are_balanced(family, device):
    model, ids = pair(family, device)[0], tokens(device)
    ids[0, :5] = 0
    optimizer = nnkit.HybridOptimizer(model, lr=1e-3)
    bias = model.model.layers[0].mlp.gate.e_score_correction_bias.clone()
    step(model, ids, attention_mask=(ids != 0).long())
    assert model.model.layers[0].mlp.gate.expert_counts.sum() == 2 * (ids != 0).sum()
    optimizer.step()
    assert not torch.equal(model.model.layers[0].mlp.gate.e_score_correction_bias, bias)


def test_a_model_compiles_whole(device):
    (ours, theirs), (ids, positions) = pair("glm_moe_dsa", device, mlp_layer_types=["dense"] * 2), packed(device)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_close(compiled(input_ids=ids, position_ids=positions, use_cache=False).logits, each_alone(theirs, ids))
