"""HybridOptimizer's state, saved and loaded again."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from nnkit import HybridOptimizer
from tests.every_module.harness import through_a_file
from tests.harness import assert_same_bits
from tests.optim.test_hybrid import WIDTH, build, everything, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_resumes_bit_for_bit(dtype, device):
    run, unbroken = (build(device, dtype, {"sparse": True}) for _ in range(2))
    train(*run, [0, 1])
    resumed = build(device, dtype, {"sparse": True}, lr=1.0)
    for target, source in zip(resumed, run, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    train(*resumed, [2])
    train(*unbroken, [0, 1, 2])
    assert_same_bits(everything(*resumed), everything(*unbroken))


def test_a_parameter_that_has_had_no_gradient_resumes_as_new_from_a_distributed_checkpoint():
    runs = [build() for _ in range(2)]
    (model, optimizer), resumed = runs
    model.moe(torch.randn(9, WIDTH)).sum().backward()
    optimizer.step()
    stepped = set(optimizer.state)
    model_state, optimizer_state = copy.deepcopy(get_state_dict(model, optimizer))
    assert set(optimizer.state) == stepped
    assert len(optimizer_state["state"]) == len([*model.parameters()]) > len(stepped)
    set_state_dict(*resumed, model_state_dict=model_state, optim_state_dict=optimizer_state)
    for run in runs:
        train(*run, [0, 1])
    assert_same_bits(resumed[0].state_dict(), model.state_dict())


def test_saved_state_loads_with_another_decay_or_prefix_but_not_into_other_parameters():
    def layers(frozen):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.LayerNorm(4))
        model[frozen].requires_grad_(False)
        return model

    saved = HybridOptimizer(layers(0), 0.1).state_dict()
    other = HybridOptimizer(nn.ModuleDict({"model": layers(0)}), 0.1, weight_decay=0)
    other.load_state_dict(saved)
    assert other.param_groups[0]["weight_decay"] == 0.1 and other.param_groups[0]["param_names"][0] == "model.1.weight"
    with pytest.raises(ValueError, match=r"expected the state of 0\.weight next, got that of 1\.weight"):
        HybridOptimizer(layers(2), 0.1).load_state_dict(saved)


@pytest.mark.gpu
def test_the_state_follows_a_model_that_moves(device):
    (model, optimizer), moved = build(), build(device)
    train(model, optimizer, [0])
    for target, source in zip(moved, (model, optimizer), strict=True):
        target.load_state_dict(source.state_dict())
    for run in ((model.to(device), optimizer), moved):
        train(*run, [1])
    assert_same_bits([everything(model, optimizer), optimizer.grad_norm], [everything(*moved), moved[1].grad_norm])
