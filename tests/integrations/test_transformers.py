"""A patched model computes what transformers' own does, on nnkit's ops."""

import copy
import inspect
from collections import Counter

import pytest
import torch

import nnkit
from tests.integrations.models import FAMILIES, assert_close, randomized, tiny, tokens, train_step

patch = nnkit.integrations.transformers.patch

RECORDED = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True}
CALLS = {
    "deepseek_v4": {"mhc_stack": 2, "mhc_head": 1, "moe_topk_gate": 2, "moe_experts": 2, "silu_and_mul": 2, "topk": 1},
    "glm5_next": {"mhc_stack": 3, "moe_topk_gate": 1, "moe_experts": 1, "silu_and_mul": 3, "indexer_topk": 1},
}
ONE_LAYER = {
    "deepseek_v4": {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["hash_moe"]},
    "glm5_next": {"layer_types": ["full_attention"], "indexer_types": ["full"], "mlp_layer_types": ["sparse"]},
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def pair(family, device):
    return patch(tiny(family, device)), tiny(family, device)


@pytest.fixture
def calls(monkeypatch):
    """How often each of `nnkit.ops` was called."""
    counts = Counter()

    def counted(name, op):
        return lambda *args, **kwargs: counts.update([name]) or op(*args, **kwargs)

    for name in nnkit.ops.__all__:
        monkeypatch.setattr(nnkit.ops, name, counted(name, getattr(nnkit.ops, name)))
    return counts


def indexer_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".indexer"))


def assert_same_step(ours, theirs, ids, **arguments):
    (output, grads), (expected, expected_grads) = (train_step(model, ids, **arguments) for model in (ours, theirs))
    assert_close(dict(output), dict(expected))
    # transformers never trains the indexer.
    assert_close({name: grad for name, grad in grads.items() if ".indexer." not in name}, expected_grads)
    return output


def test_outputs_and_gradients_agree(family, pair, device, calls):
    for model in pair:
        model.set_attn_implementation("eager")
    output = assert_same_step(*pair, tokens(device), **RECORDED)
    assert output.hidden_states and output.attentions and output.router_logits and output.aux_loss > 0
    assert calls == CALLS[family]


def test_the_kernels_run_and_agree(family, triton_backend, device, calls):
    """One layer and few tokens, for the interpreter's sake."""
    model = randomized(FAMILIES[family](num_hidden_layers=1, **ONE_LAYER[family])).to(device)
    assert_same_step(patch(copy.deepcopy(model)), model, tokens(device, batch=1, length=8))
    expected = dict.fromkeys(CALLS[family], 1) | {"sparse_attention": 1}
    if family == "deepseek_v4":
        expected["indexer_topk"] = expected.pop("topk", 1)
    assert calls == expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v4", {"scoring_func": "sigmoid", "mlp_bias": True, "layer_types": ["sliding_attention"] * 2}),
        ("glm5_next", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "hc_mult": 2}),
        ("deepseek_v4", {"hc_sinkhorn_iters": 0}),
    ],
)
def test_other_settings_agree(family, settings):
    model = randomized(FAMILIES[family](**settings))
    assert_same_step(patch(copy.deepcopy(model)), model, tokens())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_agrees_and_recomputes(family, pair, device, calls, reentrant):
    pair[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(*pair, tokens(device))
    assert calls["mhc_stack"] == 2 * CALLS[family]["mhc_stack"]


@pytest.mark.parametrize(("length", "padding"), [(1, 0), (9, 3)])
def test_generation_with_a_cache_agrees(pair, device, calls, length, padding):
    """From one token, the indexer has no entry, then fewer than it may pick, then more."""
    ids = tokens(device, length=length)
    ids[0, :padding] = 0
    settings = {"attention_mask": (ids != 0).long(), "max_new_tokens": 13 - length, "do_sample": False}
    ours, theirs = (
        model.eval().generate(ids, return_dict_in_generate=True, output_logits=True, use_cache=True, **settings)
        for model in pair
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits)
    assert calls["topk"] > 1


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_unpatched(pair, device, autocast):
    ids = tokens(device, batch=4)
    pair[1].set_experts_implementation("eager")
    if not autocast:
        pair = [model.bfloat16() for model in pair]
    truth, true_grads = train_step(copy.deepcopy(pair[1]).float(), ids)
    errors, dtypes = [], []
    for model in pair:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            output = model.train()(input_ids=ids, labels=ids, use_cache=False, output_hidden_states=True)
        output.loss.backward()
        grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        assert {name for name in grads if ".indexer." not in name} == true_grads.keys()
        # Medians, because rounding sends a few tokens of either model to other experts.
        relative = [(grads[name] - grad).norm() / grad.norm().clamp_min(1e-6) for name, grad in true_grads.items()]
        errors.append(((output.logits - truth.logits).abs().median(), torch.stack(relative).median()))
        dtypes.append([each.dtype for each in (output.logits, *output.hidden_states)])
    assert dtypes[0] == dtypes[1]
    assert errors[0][0] < 2 * errors[1][0] and errors[0][1] < max(2 * errors[1][1], 0.25)


def test_hooked_connections_are_called_as_modules(family, pair, device, calls):
    seen = [], []
    for model, outputs in zip(pair, seen, strict=True):
        layer = model.get_decoder().layers[1]
        layer.ffn_hc.register_forward_hook(lambda _module, _args, output, to=outputs: to.append(output))
    assert_same_step(*pair, tokens(device))
    assert len(seen[0]) == 1
    assert_close(*seen)
    assert calls["mhc_stack"] == CALLS[family]["mhc_stack"] - 1
    assert calls["mhc_coefficients"] == calls["mhc_pre_apply_mix"] == calls["mhc_post"] == 2


def test_connections_with_different_settings_are_not_fused(pair, device):
    for model in pair:
        model.get_decoder().layers[0].ffn_hc.hc_eps = 0.2
    assert_same_step(*pair, tokens(device))


def test_a_layer_takes_its_arguments_by_position_and_passes_on_the_same(pair, device):
    ids, received = tokens(device), []
    for model in pair:
        for layer in model.get_decoder().layers:
            layer.self_attn.register_forward_pre_hook(
                lambda _module, args, kwargs: received.append((len(args), set(kwargs))), with_kwargs=True
            )
        model(input_ids=ids)
    assert received[: len(received) // 2] == received[len(received) // 2 :]

    ours, theirs = (model.get_decoder().layers[1] for model in pair)
    recorded = []
    theirs.register_forward_hook(lambda _module, *call: recorded.append(call), with_kwargs=True)
    pair[1](input_ids=ids, use_cache=False)
    args, kwargs, expected = recorded[0]
    bound = inspect.signature(theirs.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    assert len(bound.args) > 1
    # GLM's indices follow its streams, in another order.
    assert_close(ours(*bound.args, **bound.kwargs)[0], expected[0])


@pytest.mark.parametrize("fault", [None, torch.nan])
def test_the_indexer_picks_the_same_entries(pair, device, fault):
    """Early queries see fewer entries than they may pick. A NaN must neither raise nor give a wild index."""
    ids, picks = tokens(device, batch=1), []
    indexer_of(pair[1]).register_forward_pre_hook(lambda _module, *call: picks.append(call), with_kwargs=True)
    pair[1](input_ids=ids, use_cache=False)
    args, kwargs = picks.pop()
    if fault is not None:
        (args[1] if args else kwargs["q_resid"]).detach()[0, -1] = fault
    ours, theirs = (indexer_of(model)(*args, **kwargs).sort().values for model in pair)
    assert ours.dtype == theirs.dtype and (ours == -1).any()
    assert torch.equal(ours[:, :-1], theirs[:, :-1])
    # A row of NaNs is one tie.
    assert torch.equal(ours[:, -1] >= 0, theirs[:, -1] >= 0) and ours.max() < ids.shape[1]
    assert fault is not None or torch.equal(ours, theirs)


def test_a_layer_compiles_whole(device):
    ours, theirs, ids = patch(tiny("glm5_next", device)), tiny("glm5_next", device), tokens(device)
    ours.get_decoder().layers[1].compile(backend="eager", fullgraph=True)
    with torch.no_grad():
        assert_close(*(model(input_ids=ids, use_cache=False).logits for model in (ours, theirs)))


def test_images_reach_a_patched_glm(device, calls):
    ids = tokens(device, batch=1)
    ours, theirs = patch(tiny("glm5_next", device)), tiny("glm5_next", device)
    ids[0, 3] = ours.config.image_token_id
    image = {"pixel_values": torch.randn(4, 24, device=device), "image_grid_thw": ids.new_tensor([[1, 2, 2]])}
    assert_close(ours(input_ids=ids, **image).logits, theirs(input_ids=ids, **image).logits)
    assert calls == CALLS["glm5_next"] | {"sparse_attention": 2}


def test_hash_routing_without_ids_says_so():
    with pytest.raises(ValueError, match="input_ids: expected the token ids"):
        patch(tiny("deepseek_v4"))(inputs_embeds=torch.randn(1, 4, 32))
