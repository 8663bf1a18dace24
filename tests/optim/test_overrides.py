"""How a user changes HybridOptimizer's recipe: by `overrides`, and by `add_param_group`."""

import copy

import pytest
import torch
from torch import nn

import nnkit
from nnkit import HybridOptimizer
from tests.optim.test_recipe import DECAYED, PLAIN, TABLE, choices, expect, held, module, nano_gpt, step

# Overrides.


def test_each_kind_of_key():
    model = nano_gpt(tied=True)
    first = ["h.0.mlp.0.weight", "h.0.mlp.2.weight"]
    for key, names in (
        ("h.0.mlp", first),
        ("_orig_mod.h.0.mlp", first),
        (model.h[0].mlp, first),
        ("*.c_proj", ["h.0.attn.c_proj.weight", "h.1.attn.c_proj.weight"]),
        ("lm_head.weight", ["wte.weight"]),
        ("sinkhorn", ["wte.weight"]),
        (model.wpe.weight, ["wpe.weight"]),
        (nn.Embedding, ["wte.weight", "wpe.weight"]),
    ):
        groups = held(HybridOptimizer(model, 0.01, overrides={key: {"lr_factor": 3}}))
        assert [name for name, group in groups.items() if group["lr_factor"] == 3] == names


def test_later_entries_win_and_a_rule_for_matrices_spares_biases():
    overrides = {"h": "adamw", "h.1.attn": {"rule": "muon", "weight_decay": 0.5}, "*.c_attn": {"split_rows": 8}}
    patterns = {"1.attn.c_attn.weight": ("muon", 0.5, 8), "1.attn.c_attn.bias": ("adamw", 0.5, 1), "bias": PLAIN}
    patterns |= {"1.attn.c_proj.weight": ("muon", 0.5, None), "h.*": DECAYED, "wpe.weight": PLAIN}
    expect(nano_gpt(), patterns, others=TABLE, overrides=overrides)


def test_a_rule_selects_its_parameters():
    optimizer = HybridOptimizer(nano_gpt(), 0.01, overrides={"muon": {"momentum": 0.8}, "adamw": {"eps": 1e-8}})
    found = {(group["rule"], group.get("momentum"), group.get("eps")) for group in optimizer.param_groups}
    assert found == {("muon", 0.8, None), ("sinkhorn", 0.95, 1e-20), ("adamw", None, 1e-8)}


def test_adamw_for_all_is_torchs(device):
    model = module(engram=nnkit.Engram(8, 50, heads=1, row_width=4), body=nn.Linear(8, 8)).to(device)
    twin = copy.deepcopy(model)
    decayed = [twin.engram.wkv.weight, *twin.engram.gate.parameters(), twin.body.weight]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": twin.body.bias}]
    groups.append({"params": twin.engram.embed.weight, "lr": 0.05})
    reference = torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.95), eps=1e-20, weight_decay=0)
    optimizer = HybridOptimizer(model, 0.01, max_grad_norm=None, overrides={"*": "adamw"})
    for _ in range(3):
        step(optimizer)
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = own.grad
        reference.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_none_leaves_parameters_to_another_optimizer():
    model = nano_gpt()
    optimizer, before = HybridOptimizer(model, 0.01, overrides={"wte": None}), model.wte.weight.clone()
    model.wte.weight.grad = torch.ones_like(before)
    step(optimizer)
    assert torch.equal(model.wte.weight, before) and "wte.weight" not in held(optimizer)
    assert str(optimizer).endswith("left to another optimizer:\n    wte.weight [20, 8]\n)")


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"h.0.mpl": "adamw"}, ValueError, "'h.0.mpl': expected it to match"),
        ({nn.Conv2d: "adamw"}, ValueError, "Conv2d: expected it to match"),
        ({nn.Linear(2, 2): "adamw"}, ValueError, "Linear: expected it to match"),
        ({nn.Parameter(torch.ones(2)): "adamw"}, ValueError, "Parameter: expected it to match"),
        ({nn.LayerNorm: "muon"}, ValueError, "none that suits 'muon'"),
        ({"wte": "adam"}, ValueError, "'wte': expected one of .* got 'adam'"),
        ({"wte": {"lr": 0.1}}, ValueError, "expected settings among .*lr_factor.* got 'lr'"),
        ({"wte": {"betas": (0.9, 0.9)}}, ValueError, "rule, 'sinkhorn', got 'betas'"),
        ({"h": {"momentum": 0.9}, "*": "adamw"}, ValueError, "'h': .* 'adamw', got 'momentum'"),
        ({"wte": {"rule": None, "lr_factor": 2}}, ValueError, "None, got 'lr_factor'"),
        ({"wte": {"lr_factor": -1}}, ValueError, "lr_factor: expected"),
        ({"muon": {"momentum": 1.5}}, ValueError, "momentum: expected"),
        ({"*.c_attn": {"split_rows": 5}}, ValueError, "24 rows of parameter h.0.attn.c_attn.weight"),
        ({3: "adamw"}, TypeError, "expected names, parameters, modules or classes, got int"),
        (["wte"], TypeError, "expected a dict, got list"),
    ],
)
def test_faulty_overrides(overrides, error, message):
    with pytest.raises(error, match=message):
        HybridOptimizer(nano_gpt(), 0.01, overrides=overrides)


# add_param_group.


def half_frozen(**settings):
    model = nano_gpt()
    model.h[0].requires_grad_(False)
    optimizer = HybridOptimizer(model, 0.01, **settings)
    return model.requires_grad_(True), optimizer


@pytest.mark.parametrize(
    "listed",
    [nn.Module.parameters, nn.Module.named_parameters, lambda block: [*block.parameters()] * 2],
    ids=["generator", "named", "repeated"],
)
def test_thawed_parameters_follow_the_recipe_and_the_schedule(listed):
    overrides = {"*.mlp": "adamw"}
    model, optimizer = half_frozen(overrides=overrides)
    for group in optimizer.param_groups:
        group["lr"] = 0.005
    optimizer.add_param_group({"params": listed(model.h[0])})
    assert choices(optimizer) == choices(HybridOptimizer(model, 0.01, overrides=overrides))
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(list(model.parameters()))
    assert {group["lr"] for group in optimizer.param_groups} == {0.005}
    before = copy.deepcopy(model)
    step(optimizer)
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def test_an_added_groups_own_settings_win():
    model, optimizer = half_frozen(overrides={"h.0.ln": None})
    attn = {"params": model.h[0].attn.parameters(), "rule": "muon", "lr": 0.5, "momentum": 0.8, "name": "attn"}
    optimizer.add_param_group(attn)
    optimizer.add_param_group({"params": model.h[0].ln.weight, "rule": "adamw", "param_names": ["any"]})
    weight, bias = (held(optimizer)[f"h.0.attn.c_attn.{name}"] for name in ("weight", "bias"))
    assert (weight["rule"], weight["lr"], weight["momentum"], weight["name"]) == ("muon", 0.5, 0.8, "attn")
    assert (bias["rule"], bias["lr"], bias["name"]) == ("adamw", 0.5, "attn")
    assert choices(optimizer)["h.0.ln.weight"] == DECAYED


def test_a_refused_group_changes_nothing():
    model, optimizer = half_frozen(overrides={"wpe": None})
    block, before = list(model.h[0].parameters()), (optimizer.state_dict(), str(optimizer))
    for group, error, message in (
        # In the first three, Muon's groups are sound and come first.
        ({"params": [*block, model.h[1].ln.bias]}, ValueError, "more than one parameter group"),
        ({"params": block, "betas": (0.9, 2)}, ValueError, "betas: expected"),
        ({"params": block, "eps": 0}, ValueError, "eps: expected"),
        ({"params": block, "lr": -1}, ValueError, "lr: expected"),
        ({"params": block, "lr_factor": "2"}, TypeError, "lr_factor: expected"),
        ({"params": block, "tau": 0.1}, ValueError, "'adamw' or 'muon', got 'tau'"),
        ({"params": block, "rule": "sgd"}, ValueError, "got 'sgd'"),
        ({"params": [nn.Parameter(torch.ones(2))]}, ValueError, "expected parameters of the model"),
        ({"params": model.wpe.weight}, ValueError, "left to another optimizer"),
        ({"params": []}, ValueError, "got none"),
        ({"params": [model.h[0]]}, TypeError, "expected parameters, got Module"),
        ({"param": block}, TypeError, "expected a dict with 'params'"),
        (block, TypeError, "expected a dict with 'params', got list"),
    ):
        with pytest.raises(error, match=message):
            optimizer.add_param_group(group)
        assert (optimizer.state_dict(), str(optimizer)) == before
