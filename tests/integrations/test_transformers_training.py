"""A patched model's routers are counted and balanced as `Router` is, and `amax_gain` measures its mixing."""

import copy
import pickle

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import nnkit
from tests.integrations.models import FAMILIES, tiny, tokens, train_step

patch = nnkit.integrations.transformers.patch


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def gates(model):
    return {name: each for name, each in model.named_modules() if name.endswith("mlp.gate")}


def gate_of(model):
    return model.get_decoder().layers[1].mlp.gate


@torch.no_grad()
def chosen(family, ids, mask=None):
    """The loads by name, from the choices of transformers' own routers."""
    model, loads = tiny(family, ids.device), {}
    if family == "deepseek_v4" and mask is not None:
        # Each row alone, as transformers 5.17 would compress its padding.
        rows = [chosen(family, row[real.bool()].unsqueeze(0)) for row, real in zip(ids, mask, strict=True)]
        return {name: torch.tensor([row[name] for row in rows]).sum(0).tolist() for name in rows[0]}
    real = slice(None) if mask is None else mask.flatten().bool()
    for name, gate in gates(model).items():

        def note(_module, _args, output, name=name):
            loads[name] = output[2][real].flatten().bincount(minlength=8).tolist()

        gate.register_forward_hook(note)
    model(input_ids=ids, attention_mask=mask, use_cache=False)
    return loads


def counted(model):
    return {name: load.counts.tolist() for name, load in nnkit.balance_experts(model, 0).items()}


def padding(ids):
    mask = torch.ones_like(ids)
    mask[0, :3] = mask[1, -5:] = 0
    return mask


@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "frozen", "deepcopy", "pickle"])
def test_each_real_token_counts_once(family, how, device):
    original = model = patch(tiny(family, device))
    ids = tokens(device)
    if how in ("checkpoint", "reentrant", "frozen"):
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "frozen":
        model.model.requires_grad_(False)
    elif how in ("deepcopy", "pickle"):
        model = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    for row, mask in zip(ids.split(1), padding(ids).split(1), strict=True):
        train_step(model, row, attention_mask=mask)
    model.eval()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    assert model is original or not gate_of(original).expert_counts.any()
    assert counted(model) == chosen(family, ids, padding(ids))


def test_padding_is_no_load_after_linear_attention(device):
    model = patch(FAMILIES["glm5_next"](mlp_layer_types=["sparse"] * 3)).to(device)
    ids = tokens(device)
    train_step(model, ids, attention_mask=padding(ids))
    assert [sum(counts) for counts in counted(model).values()] == [2 * padding(ids).sum()] * 3


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, input_ids=None):
        return self.inner(x) if input_ids is None else self.inner(x, input_ids)


@pytest.mark.parametrize("path", ["mlp", "mlp.gate"])
@pytest.mark.parametrize("passes_keywords", [False, True])
def test_a_wrapper_gets_the_padding_only_if_it_can_take_it(path, passes_keywords):
    model, ids = patch(tiny("deepseek_v4")), tokens()
    layer = model.model.layers[1]
    layer.set_submodule(path, (checkpoint_wrapper if passes_keywords else Wrapper)(layer.get_submodule(path)))
    train_step(model, ids, attention_mask=padding(ids))
    assert sum([*counted(model).values()][1]) == 2 * (padding(ids).sum() if passes_keywords else ids.numel())


def test_a_compiled_copy_counts_its_own_tokens(device):
    torch.compiler.reset()
    model, ids = copy.deepcopy(patch(tiny("deepseek_v4", device))), tokens(device)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    model.model.layers[1].mlp.compile(backend="aot_eager", fullgraph=True)
    train_step(model, ids, attention_mask=padding(ids))
    assert counted(model) == chosen("deepseek_v4", ids, padding(ids))


def test_a_pickle_without_counts_opens_and_counts(family):
    """As the first release wrote it, whose MoE blocks were transformers' own."""
    model, plain, ids = patch(tiny(family)), tiny(family), tokens()
    for name, gate in gates(model).items():
        for added in vars(gate).keys() - vars(plain.get_submodule(name)).keys():
            delattr(gate, added)
        block = name.removesuffix(".gate")
        model.get_submodule(block).__class__ = type(plain.get_submodule(block))
    model = pickle.loads(pickle.dumps(model))
    train_step(model, ids)
    assert counted(model) == chosen(family, ids)


@pytest.mark.parametrize("order", ["patch first", "optimizer first"])
def test_the_optimizer_balances(family, order, device):
    model, ids = tiny(family, device), tokens(device)
    optimizer = nnkit.HybridOptimizer(patch(model) if order == "patch first" else model, 1e-3, balance_rate=0.25)
    before = gate_of(patch(model)).e_score_correction_bias.clone()
    train_step(model, ids)
    optimizer.step()
    expected = chosen(family, ids)
    assert {name: load.counts.tolist() for name, load in optimizer.expert_load.items()} == expected
    counts = before.new_tensor([*expected.values()][-1])
    torch.testing.assert_close(gate_of(model).e_score_correction_bias, before + 0.25 * (counts.mean() - counts).sign())


@pytest.mark.parametrize("order", ["patch first", "cast first"])
def test_a_bfloat16_model_keeps_and_moves_an_exact_bias(family, order):
    source = tiny(family)
    exact = gate_of(source).e_score_correction_bias.add_(7).clone()
    if order == "patch first":
        model = patch(source).bfloat16()
    else:
        model = patch(tiny(family).bfloat16())
        model.load_state_dict(source.state_dict())
    assert torch.equal(gate_of(model).e_score_correction_bias, exact)
    gate_of(model).expert_counts[0] = 5
    nnkit.balance_experts(model)
    assert (gate_of(model).e_score_correction_bias - exact).tolist() == pytest.approx([-1e-3] + [1e-3] * 7, abs=1e-6)


def test_amax_gain_is_that_of_transformers_own_mixing(family, device):
    plain, ids, combs = tiny(family, device), tokens(device), []
    for name, module in plain.named_modules():
        if name.endswith("_hc"):
            module.register_forward_hook(lambda _module, _args, output: combs.append(output[1].double()))
    plain(input_ids=ids)
    product = combs[0].mT
    for comb in combs[1:]:
        product = comb.mT @ product
    expected = [product.sum(dim).amax(-1).mean().item() for dim in (-1, -2)]
    model = patch(tiny(family, device)).train()
    assert nnkit.amax_gain(model, input_ids=ids) == pytest.approx(expected, rel=1e-4)
    assert model.training and not gate_of(model).expert_counts.any()


def test_an_unpatched_model_is_told_to_be_patched():
    model = tiny("deepseek_v4")
    with pytest.raises(ValueError, match="Patch a transformers model first"):
        nnkit.balance_experts(model)
    with pytest.raises(ValueError, match="V4 and GLM-5-next have mHC, and must be patched"):
        nnkit.amax_gain(model, tokens())
