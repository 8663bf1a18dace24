"""`patch` fills a hash table that was never filled, and no other."""

import copy
import warnings

import pytest
import torch

import nnkit
from tests.integrations.models import deepseek_v4, tiny, tokens, train_step

patch = nnkit.integrations.transformers.patch
TWO = {"mlp_layer_types": ["hash_moe"] * 2}


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())


def tables(model):
    return torch.stack([each for name, each in model.state_dict().items() if name.endswith("tid2eid")])


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_new_model_gets_balanced_tables_whatever_the_seed(top_k):
    found = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = deepseek_v4(num_experts_per_tok=top_k, **TWO)
        before = torch.get_rng_state()
        with warnings.catch_warnings(action="error"):
            found.append(tables(patch(model)))
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(*found) and not torch.equal(*found[0])
    for table in found[0]:
        loads = table.flatten().bincount(minlength=8)
        assert loads.max() - loads.min() <= 1 and table.sort().values.diff().all()


@pytest.mark.parametrize("route", ["patch, to_empty", "to_empty, patch", "real to_empty", "again"])
def test_every_way_to_initialise_ends_with_the_same_tables(route):
    expected = tables(patch(deepseek_v4(**TWO)))
    with torch.device("meta" if "," in route else "cpu"):
        model = deepseek_v4(**TWO)
        if route != "to_empty, patch":
            patch(model)
    if "to_empty" in route:
        model.to_empty(device="cpu").init_weights()
    if "," not in route:
        model.apply(model._init_weights)
    assert torch.equal(tables(patch(model)), expected)


@pytest.mark.filterwarnings("ignore:a hash layer")
@pytest.mark.parametrize("left_in_memory", [0, 12345])
def test_init_weights_replaces_what_to_empty_left_before_patching(left_in_memory):
    with torch.device("meta"):
        model = deepseek_v4(**TWO)
    for each in model.to_empty(device="cpu").state_dict().values():
        each.fill_(1 if each.is_floating_point() else left_in_memory)
    patch(model).double().init_weights()
    assert torch.equal(tables(model), tables(patch(deepseek_v4(**TWO))))


def test_inference_mode_may_surround_the_building_or_the_patching():
    with torch.inference_mode():
        built = deepseek_v4()
    model = deepseek_v4().bfloat16()
    with torch.inference_mode():
        patch(model)
    assert torch.equal(tables(patch(built)), tables(model))
    train_step(model, tokens())
    nnkit.balance_experts(model)
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.any()


def test_a_filled_table_is_kept():
    model = deepseek_v4()
    model.model.layers[0].mlp.gate.tid2eid[-1, -1] = 257
    patch(model).type(torch.bfloat16).apply(model._init_weights)
    assert tables(model).double().sum() == 257


@pytest.mark.parametrize("meta", [False, True])
def test_what_is_loaded_after_patching_is_kept(meta):
    for source in (tiny("deepseek_v4"), deepseek_v4()):
        with torch.device("meta" if meta else "cpu"):
            model = patch(deepseek_v4())
        model.load_state_dict(source.state_dict(), assign=meta)
        patch(model).double()
        model.model.layers[0].apply(model._init_weights)
        assert torch.equal(tables(model), tables(source))


@pytest.mark.parametrize("route", ["from_pretrained", "copied", "moved", "load_state_dict"])
def test_zeros_that_were_loaded_or_trained_with_are_kept(route, tmp_path):
    source, ids = deepseek_v4(), tokens()
    if route == "load_state_dict":
        train_step(source, ids)
        torch.optim.SGD(source.model.layers[0].self_attn.parameters(), 1e-3).step()
        model = deepseek_v4()
        model.load_state_dict(source.state_dict())
    else:
        source.save_pretrained(tmp_path)
        model = type(source).from_pretrained(tmp_path)
    if route == "copied":
        model = copy.deepcopy(model)
    elif route == "moved":
        # As a move to another device would.
        model._apply(torch.clone)
    with pytest.warns(RuntimeWarning, match="every token to expert 0"):
        patch(model)
    assert not tables(model).any()
