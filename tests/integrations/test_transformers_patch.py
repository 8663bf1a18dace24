"""What `patch` changes and what it leaves, what it refuses, and what becomes of a saved model."""

import copy
import functools
import pickle
import sys
import warnings

import pytest
import torch
from torch import nn

import nnkit
from tests.integrations.models import (
    FAMILIES,
    assert_close,
    deepseek_v4,
    glm5_next,
    randomized,
    tiny,
    tokens,
    train_step,
    transformers,
)
from tests.test_backend import run_python

patch = nnkit.integrations.transformers.patch
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())


def patched_in(model):
    return {name for name, module in model.named_modules() if type(module).__module__.startswith("nnkit.")}


def logits(model, ids):
    return model.eval()(input_ids=ids).logits


@every_family
def test_only_the_classes_of_this_instance_change(family):
    model = tiny(family)
    sibling, config = type(model)(model.config), copy.deepcopy(model.config)
    state = model.state_dict(keep_vars=True)
    before = [(module, type(module)) for module in model.modules()]
    with warnings.catch_warnings(action="error"):
        assert patch(model) is model
        classes = [type(module) for module in model.modules()]
        assert patch(model) is model and classes == [type(module) for module in model.modules()]

    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[name] is state[name] for name in state)
    for module, (same, kind) in zip(model.modules(), before, strict=True):
        assert module is same and isinstance(module, kind) and type(module).__name__ == kind.__name__
    kinds = {name.rpartition(".")[2] for name in patched_in(model)}
    assert kinds >= {"0", "attn_hc", "ffn_hc", "gate", "experts", "shared_experts", "indexer"}
    assert ("q_b_norm" in kinds) == (family == "deepseek_v4")
    assert model.config == config and model.get_experts_implementation() == sibling.get_experts_implementation()
    assert "nnkit" not in model.get_experts_implementation().values()
    assert not patched_in(sibling) and not patched_in(type(model)(model.config))
    assert "nnkit" in repr(model)


@every_family
def test_an_earlier_optimizer_and_earlier_recording_go_on_working(family):
    models, ids, results = (tiny(family), tiny(family)), tokens(), []
    for model, change in zip(models, (patch, lambda same: same), strict=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        start = train_step(model, ids, output_router_logits=True)[0].loss
        train_step(change(model), ids)
        optimizer.step()
        results.append(dict(model(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True)))
        assert results[-1]["loss"] != start
    assert_close(*results)


@every_family
def test_base_models_and_wrappers(family):
    whole, ids = patch(tiny(family)), tokens()
    for reach in (lambda model: model.model, lambda model: model.get_decoder(), nn.DataParallel):
        model = tiny(family)
        holder = reach(model)
        assert patch(holder) is holder and patched_in(model) == patched_in(whole)
    base = patch(tiny(family).model)
    assert torch.equal(base(input_ids=ids).last_hidden_state, whole.model(input_ids=ids).last_hidden_state)


@every_family
def test_copies_stay_patched(family):
    model, ids = tiny(family), tokens()
    # accelerate leaves this behind when it removes its hooks.
    for module in model.get_decoder().layers[1].modules():
        module.forward = module.forward
    patch(model)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert patched_in(copied) == patched_in(model)
        assert torch.equal(logits(copied, ids), logits(model, ids))


def test_a_saved_model_loads_without_nnkit(tmp_path):
    ids, expected = tokens(), {}
    torch.save(ids, tmp_path / "ids.pt")
    for family in FAMILIES:
        model = patch(tiny(family))
        model.set_experts_implementation("nnkit")
        model.save_pretrained(tmp_path / family)
        expected[family] = logits(model, ids)
    code = f"""
import pathlib, sys, torch, transformers
root = pathlib.Path({str(tmp_path)!r})
ids, results = torch.load(root / "ids.pt", weights_only=True), {{}}
for family in {list(FAMILIES)}:
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(root / family).architectures[0])
    results[family] = kind.from_pretrained(root / family)(input_ids=ids).logits
assert "nnkit" not in sys.modules
torch.save(results, root / "logits.pt")

import nnkit
patch = nnkit.integrations.transformers.patch
patch(kind.from_pretrained(root / family, experts_implementation="nnkit"))(input_ids=ids)
assert "transformers.trainer" not in sys.modules
"""
    result = run_python(code, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert_close(torch.load(tmp_path / "logits.pt", weights_only=True), expected)
    assert not any("nnkit" in path.read_text() for path in tmp_path.glob("*/*.json"))


@pytest.mark.parametrize(
    ("stand_in", "message"), [(None, "needs transformers: pip install"), ("5.9.1", "5.17 or newer, got 5.9.1")]
)
def test_a_missing_or_old_transformers_is_named(monkeypatch, stand_in, message):
    monkeypatch.delitem(sys.modules, "nnkit.integrations.transformers")
    monkeypatch.delattr(nnkit.integrations, "transformers")
    if stand_in is None:
        monkeypatch.setitem(sys.modules, "transformers", None)
    else:
        monkeypatch.setattr(sys.modules["transformers"], "__version__", stand_in)
    with pytest.raises(ImportError, match=message):
        _ = nnkit.integrations.transformers
    assert not hasattr(nnkit.integrations, "unknown")


def test_an_unknown_model_is_refused():
    config = transformers.LlamaConfig(vocab_size=3, hidden_size=32, intermediate_size=4, num_hidden_layers=0)
    with pytest.raises(TypeError, match=r"DeepSeek-V4 or GLM-5-next.*got LlamaModel.*set_experts_implementation"):
        patch(transformers.LlamaModel(config))
    with pytest.raises(TypeError, match=r"model: expected an nn\.Module, got str"):
        patch("deepseek-ai/DeepSeek-V4-Flash")


def offload(module):
    """As accelerate does it: the instance's own forward fetches the parameters, and calls `_old_forward`."""
    stored = dict(module._parameters)
    absent = {name: each if each is None else nn.Parameter(each.to("meta")) for name, each in stored.items()}

    def forward(*args, **kwargs):
        module._parameters.update(stored)
        output = module._old_forward(*args, **kwargs)
        module._parameters.update(absent)
        return output

    module._old_forward, module.forward = module.forward, forward
    module._parameters.update(absent)


def test_an_offloaded_model_runs_on_nnkit(monkeypatch):
    model, ids = tiny("deepseek_v4"), tokens()
    expected, names = logits(model, ids), patched_in(patch(tiny("deepseek_v4")))
    for name in names:
        offload(model.get_submodule(name))
    assert patched_in(patch(model)) == names
    assert_close(logits(model, ids), expected)
    for op in ("mhc_coefficients", "mhc_post", "mhc_head", "moe_topk_gate", "moe_experts", "indexer_topk"):
        with monkeypatch.context() as changes, pytest.raises(ZeroDivisionError):
            changes.setattr(nnkit.ops, op, lambda *_, **__: 1 / 0)
            logits(model, ids)


def with_subclass():
    model = deepseek_v4()
    connection = model.model.layers[1].ffn_hc

    class Halved(type(connection)):
        def forward(self, streams):
            return [each / 2 for each in super().forward(streams)]

    connection.__class__ = Halved
    return model


def with_own_forward():
    model = deepseek_v4()
    head = model.model.hc_head
    head.forward = functools.partial(torch.mean, dim=2)
    return model


def with_other_experts():
    class Quantised(nn.Module):
        def forward(self, x, indices, weights):
            return x * weights[:, :1].gt(0)

    model = deepseek_v4()
    model.model.layers[1].mlp.experts = Quantised()
    return model


@pytest.mark.parametrize(
    ("build", "left", "reason"),
    [
        (functools.partial(deepseek_v4, hidden_act="gelu"), "layers.0.mlp.experts", "activation is SiLU, got GELU"),
        (functools.partial(deepseek_v4, scoring_func="relu6"), "layers.0.mlp.gate", "sigmoid, got ReLU6"),
        (functools.partial(deepseek_v4, routed_scaling_factor=0.0), "layers.1.mlp.gate", "route_scale"),
        (functools.partial(glm5_next, swiglu_limit=0.0), "language_model.layers.0.mlp", "finite limit, got 0.0"),
        (functools.partial(glm5_next, routed_scaling_factor=-1.0), "language_model.layers.1.mlp.gate", "route_scale"),
        (with_subclass, "layers.1.ffn_hc", "Halved.*it is a subclass"),
        (with_own_forward, "hc_head", "replaced its forward"),
        (with_other_experts, "layers.1.mlp.experts", "Quantised.*as quantised ones do"),
    ],
)
def test_a_part_that_nnkit_cannot_run_is_left_or_refused(build, left, reason):
    model, ids = randomized(build()), tokens()
    expected = logits(model, ids)
    with nnkit.use_backend("triton"), pytest.raises(ValueError, match=reason):
        patch(model)
    assert not patched_in(model)
    with pytest.warns(RuntimeWarning, match=reason):
        patch(model)
    assert patched_in(model) and left not in patched_in(model.model)
    assert_close(logits(model, ids), expected)
