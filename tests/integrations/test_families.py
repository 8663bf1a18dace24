"""What holds for DeepSeek-V3.2, GLM-5, GLM-5-next's sparse attention and Qwen4 alike, once patched."""

import copy
import pickle
import warnings

import pytest
import torch

import nnkit
from tests.integrations.families import BUILDERS, assert_same_step, pair, step
from tests.integrations.models import assert_close, tokens

patch = nnkit.integrations.transformers.patch
pytestmark = [
    pytest.mark.parametrize("family", BUILDERS),
    pytest.mark.filterwarnings("error:nnkit leaves", "ignore:Qwen4's indexer"),
]


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())


def padded(device):
    ids = tokens(device, batch=3, length=14)
    ids[0, :4] = ids[1, -3:] = 0
    return ids, (ids != 0).long()


@pytest.mark.parametrize("use_cache", [False, True])
def test_logits_and_gradients_agree(family, device, use_cache):
    models, (ids, mask) = pair(family, device), padded(device)
    assert_same_step(*models, ids, attention_mask=mask, use_cache=use_cache)
    assert_same_step(*models, ids[2:], use_cache=use_cache)


def test_the_kernels_run_and_agree(family, triton_backend, device):
    """Few tokens and no routed experts where a family can do without, for the interpreter's sake."""
    dense = {"mlp_layer_types": ["dense"], "layer_types": ["full_attention"], "indexer_types": ["full"]}
    small = {
        "qwen4_exp": {"layer_types": ["linear_attention"], "num_experts": 2},
        "glm5_next": dense | {"index_topk": 2, "index_kpool": 2},
        "glm_moe_dsa": {"mlp_layer_types": ["dense"], "indexer_types": ["full"]},
        "deepseek_v32": {"mlp_layer_types": ["dense"]},
    }
    ours, theirs = pair(family, device, num_hidden_layers=1, **small[family])
    ids = tokens(device, batch=1, length=7)
    ids[0, 0] = 0
    eager = copy.deepcopy(ours)
    arguments = {"attention_mask": (ids != 0).long(), "use_cache": False}
    logits, grads = step(ours, ids, **arguments)
    with nnkit.use_backend("eager"):
        assert_close((logits, grads), step(eager, ids, **arguments))
    assert_close(logits, step(theirs, ids, **arguments)[0])


@pytest.mark.parametrize(("length", "cache"), [(1, "dynamic"), (14, "dynamic"), (14, "static")])
def test_generation_agrees(family, device, length, cache):
    ids, mask = (each[::2, -length:] for each in padded(device))
    settings = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, theirs = (
        model.eval().generate(ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **settings)
        for model in pair(family, device)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(family, device, reentrant):
    """Two forwards come before either backward, so each must keep its own shared indices."""
    model, batches, grads = pair(family, device)[0].train(), [tokens(device), tokens(device)], []
    for _ in range(2):
        model.zero_grad()
        sum(model(input_ids=ids, labels=ids, use_cache=False).loss for ids in batches).backward()
        grads.append({name: each.grad for name, each in model.named_parameters()})
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*grads)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_unpatched(family, device, autocast):
    models, ids, errors = pair(family, device), tokens(device, batch=4), []
    models[1].set_experts_implementation("eager")
    truth = models[1](input_ids=ids).logits
    for model in models:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            output = (model if autocast else model.bfloat16()).train()(input_ids=ids, labels=ids)
        output.loss.backward()
        assert all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None)
        # A median, because rounding makes a few tokens choose other keys or experts.
        errors.append((output.logits - truth).abs().median())
    assert errors[0] < 2 * errors[1]


def test_only_this_instance_changes_and_copies_stay_patched(family, device):
    model, ids = pair(family, device)[1], tokens(device)
    state, config = model.state_dict(keep_vars=True), model.config.to_dict()
    expected = model(input_ids=ids, use_cache=False, output_hidden_states=True)
    assert patch(patch(model)).config.to_dict() == config
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[name] is state[name] for name in state)
    assert "nnkit" not in repr(type(model)(model.config))
    assert_close(dict(model(input_ids=ids, use_cache=False, output_hidden_states=True)), dict(expected))

    # transformers' hooks for recording outputs do not pickle.
    fresh = pair(family, device)[0]
    copied = pickle.loads(pickle.dumps(fresh))
    assert [type(each) for each in copied.modules()] == [type(each) for each in fresh.modules()]
    assert_close(copied(input_ids=ids).logits, expected.logits)


def test_it_saves_as_the_original_does(family, tmp_path):
    for name, model in zip(("ours", "plain"), pair(family, "cpu"), strict=True):
        model.get_decoder().save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()


def test_a_hook_on_what_would_be_bypassed_still_runs(family, device):
    models, ids = pair(family, device), tokens(device)
    for model in models:
        for name, module in model.named_modules():
            if name.endswith(("kv_b_proj", "norm_conv")):
                module.register_forward_hook(lambda _module, _args, output: output.tanh())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same_step(*models, ids)
    assert any("nnkit leaves" in str(each.message) for each in caught)
