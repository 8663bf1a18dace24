"""SinkhornOptimizer as a torch optimizer, and the split of a model's parameters."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import nnkit
from nnkit import SinkhornOptimizer, split_parameters
from tests.harness import assert_same_bits
from tests.sinkhorn.test_update import direct_form


def table(device="cpu", dtype=torch.float32, rows=12):
    return nn.Parameter(torch.randn(rows, 8, device=device).to(dtype))


def gradient(param, step):
    return torch.randn(param.shape, generator=torch.Generator().manual_seed(step)).to(param)


def train(optimizer, steps):
    for step in steps:
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = gradient(param, step)
        optimizer.step()


@pytest.mark.tilelang
def test_groups_and_a_scheduler_follow_the_formulas(backend, device):
    params = [table(device), table(device)]
    settings = [{"lr": 0.1, "nesterov": True, "weight_decay": 0.0}, {"lr": 0.5, "nesterov": False, "weight_decay": 0.2}]
    optimizer = SinkhornOptimizer([{"params": [p], **own} for p, own in zip(params, settings, strict=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    expected = [param.detach().double() for param in params]
    for step in range(3):
        train(optimizer, [step])
        scheduler.step()

    for param, weight, own in zip(params, expected, settings, strict=True):
        momentum = 0
        for step in range(3):
            grad, lr = gradient(weight, step), own["lr"] * 0.5**step
            momentum = 0.95 * momentum + 0.05 * grad
            direction = 0.95 * momentum + 0.05 * grad if own["nesterov"] else momentum
            weight = weight * (1 - lr * own["weight_decay"]) - 0.18 * lr * direct_form(direction, 11)
        torch.testing.assert_close(param.detach(), weight.float())


def test_a_closure_and_a_parameter_without_gradient(backend, device):
    used, unused = table(device), table(device)
    optimizer, before = SinkhornOptimizer([used, unused], 0.1, steps=3), unused.detach().clone()

    def closure():
        optimizer.zero_grad()
        loss = used.square().mean()
        loss.backward()
        return loss

    first, second = optimizer.step(closure), optimizer.step(closure)
    assert second < first and torch.equal(unused, before) and unused not in optimizer.state


def test_a_tensor_rate_and_a_sparse_gradient_change_nothing(backend, device):
    dense, sparse = (nn.Embedding(12, 8, sparse=flag, device=device) for flag in (False, True))
    sparse.load_state_dict(dense.state_dict())
    for embedding, lr in ((dense, 0.25), (sparse, torch.tensor(0.25, device=device))):
        embedding(torch.tensor([3, 5, 3], device=device)).sin().sum().backward()
        SinkhornOptimizer(embedding.parameters(), lr, steps=3).step()
    # The columns' sums skip other rows, so their order differs.
    torch.testing.assert_close(sparse.weight, dense.weight, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {"momentum_dtype": torch.bfloat16}),
        (torch.bfloat16, {"stochastic_rounding": False}),
        (torch.bfloat16, {"seed": 7}),
        (torch.float16, {}),
    ],
)
def test_resume_is_bit_exact(dtype, settings, backend, device):
    param = table(device, dtype)
    unbroken = SinkhornOptimizer([param], 0.05, steps=3, **settings)
    train(unbroken, range(2))
    file, twin = io.BytesIO(), nn.Parameter(param.detach().clone())
    torch.save(unbroken.state_dict(), file)
    file.seek(0)
    resumed = SinkhornOptimizer([twin], 1.0)
    resumed.load_state_dict(torch.load(file, weights_only=True, map_location="cpu"))
    for optimizer in (unbroken, resumed):
        train(optimizer, range(2, 4))
    assert_same_bits([twin, resumed.state[twin]], [param, unbroken.state[param]])
    assert resumed.state[twin]["momentum_buffer"].dtype == settings.get("momentum_dtype", torch.float32)


def test_stochastic_rounding_keeps_small_updates():
    params = [nn.Parameter(torch.ones(32, 64, dtype=torch.bfloat16)) for _ in range(3)]
    groups = [{"params": params[:1], "stochastic_rounding": False}, {"params": params[1:]}]
    optimizer = SinkhornOptimizer(groups, 1e-3, gamma=0.5)
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(50):
        optimizer.step()
    assert (params[0] == 1).all() and not torch.equal(params[1], params[2])
    assert params[1].float().mean().item() == pytest.approx(1 - 50 * 5e-4, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_16_bit_tables_learn_by_default(dtype, sparse, device):
    start, target = torch.randn(2, 128, 64, device=device).to(dtype).float()

    def progress(dtype):
        param = nn.Parameter(start.to(dtype, copy=True))
        optimizer = SinkhornOptimizer([param], 3e-4)
        for _ in range(200):
            grad = (param.detach() - target).to(dtype)
            param.grad = grad.to_sparse(1) if sparse else grad
            optimizer.step()
        return (start - target).square().mean() - (param - target).square().mean()

    assert 0.9 < progress(dtype) / progress(torch.float32) < 1.1


@pytest.mark.parametrize("number", [np.float32, np.float64, np.array])
def test_numpy_numbers_step_and_save_as_pythons_do(number):
    start, runs = table(), []
    for convert in (float, number):
        optimizer, file = SinkhornOptimizer([copy.deepcopy(start)], convert(0.25), seed=np.int64(3)), io.BytesIO()
        train(optimizer, [0])
        optimizer.param_groups[0]["lr"] = convert(0.5)
        train(optimizer, [1])
        optimizer.param_groups[0]["lr"] = convert(0.125)
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        assert torch.load(file, weights_only=True)["param_groups"][0]["lr"] == 0.125
        runs.append(optimizer.param_groups[0]["params"])
    assert_same_bits(*runs)


def test_the_op_takes_a_numpy_rate(backend, device):
    weights, grad = torch.ones(2, 4, 8, device=device), torch.randn(4, 8, device=device)
    for weight, lr in zip(weights, (0.25, np.float32(0.25)), strict=True):
        nnkit.ops.sinkhorn_update(weight, grad, torch.zeros_like(grad), lr, steps=1)
    assert_same_bits(*weights)


@pytest.mark.parametrize("option", ["full_state_dict", "cpu_offload", "flatten_optimizer_state_dict"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_torchs_state_dict_options(option, sparse, device):
    def step(model, optimizer, index):
        model(torch.tensor([index, 7], device=device)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    models, options = (
        [nn.Embedding(9, 8, sparse=sparse, device=device) for _ in range(2)],
        StateDictOptions(**{option: True}),
    )
    chosen = {"momentum": 0.3, "tau": 0.9, "momentum_dtype": torch.bfloat16}
    saved, loaded = ((model, SinkhornOptimizer(model.parameters(), 0.1, **chosen)) for model in models)
    for index in range(4):
        step(*saved, index)
    loaded[0].load_state_dict(saved[0].state_dict())
    set_optimizer_state_dict(*loaded, get_optimizer_state_dict(*saved, options=options), options=options)
    for run in (saved, loaded):
        step(*run, 0)
    assert_same_bits(*([model.weight, optimizer.state[model.weight]] for model, optimizer in (saved, loaded)))
    assert loaded[1].param_groups[0]["momentum_dtype"] is torch.bfloat16


def test_loading_copies_and_runs_hooks_around_the_whole_state():
    source, target = SinkhornOptimizer([table()], 0.1), SinkhornOptimizer([table()], 0.1)
    train(source, [0])
    seen, before = [], copy.deepcopy(source.state_dict()["state"])
    target.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    target.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    target.load_state_dict(source.state_dict())
    train(copy.deepcopy(target), [1])
    train(target, [1])
    assert seen == [1, 1]
    assert_same_bits(source.state_dict()["state"], before)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    def saved(optimizer, **changes):
        train(optimizer, [0])
        state_dict = optimizer.state_dict()
        state_dict["param_groups"][0].update(changes)
        return state_dict

    optimizer = SinkhornOptimizer([table()], 0.1)
    before = copy.deepcopy(saved(optimizer))
    for state_dict, message in [
        (saved(SinkhornOptimizer([table()], 0.2), format_version=4), "format version up to 3, got 4"),
        (saved(torch.optim.Adam([table()])), "another optimizer"),
        (saved(SinkhornOptimizer([table(rows=5)], 0.2)), r"momentum_buffer: expected shape \[12, 8\], got \[5, 8\]"),
        (saved(SinkhornOptimizer([table(), table()], 0.2)), r"groups of \[1\] parameters, got \[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state_dict)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_same_bits(optimizer.state_dict()["state"], before["state"])


def test_a_parameter_that_is_not_a_matrix_is_named():
    with pytest.raises(ValueError, match=r"parameter bias: expected a matrix \[rows, width\], got shape \[4\]"):
        SinkhornOptimizer(nn.Linear(3, 4).named_parameters(), 0.1)
    optimizer = SinkhornOptimizer([table()], 0.1)
    with pytest.raises(ValueError, match="expected a matrix"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2, 2, 2))]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(("name", "value"), [("steps", 10), ("momentum", 1), ("momentum_dtype", torch.float16)])
def test_a_bad_setting_is_refused_before_any_update(name, value):
    with pytest.raises(ValueError, match=name):
        SinkhornOptimizer([table()], 0.1, **{name: value})
    first = table()
    optimizer, before = SinkhornOptimizer([{"params": [first]}, {"params": [table()]}], 0.1), first.detach().clone()
    optimizer.param_groups[1][name] = value
    with pytest.raises(ValueError, match=name):
        train(optimizer, [0])
    assert torch.equal(first, before) and not optimizer.state


def test_a_backend_that_declines_one_parameter_updates_none(triton_backend, device):
    first = table(device)
    optimizer, before = SinkhornOptimizer([first, table(device, torch.float64)], 0.1), first.detach().clone()
    with pytest.raises(ValueError, match="got float64"):
        train(optimizer, [0])
    assert torch.equal(first, before) and not optimizer.state


def names(model, params):
    return [name for name, param in model.named_parameters() if any(param is each for each in params)]


def test_split_finds_the_tables():
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(16, 8),
            "positions": nn.Embedding(32, 8),
            "engram": nnkit.Engram(8, 50, heads=1, row_width=4),
            "up": nn.Linear(8, 16),
            "frozen": nn.Linear(8, 8).requires_grad_(False),
            "logits": nn.Linear(8, 16),
        }
    )
    tables, rest = split_parameters(model)
    assert names(model, tables) == ["tokens.weight", "engram.embed.weight", "logits.weight"]
    assert sorted(map(id, tables + rest)) == sorted(id(param) for param in model.parameters() if param.requires_grad)
    assert names(model, split_parameters(model, tables=[model["up"]])[0]) == ["engram.embed.weight", "up.weight"]
    with pytest.raises(ValueError, match="tables: expected modules of the model"):
        split_parameters(model, tables=[nn.Linear(2, 2)])


def test_split_takes_no_hidden_layer_for_the_head():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    assert names(model, split_parameters(model)[0]) == ["0.weight"]


@pytest.mark.parametrize(("tied", "expected"), [(True, []), (False, ["lm_head.weight"])])
def test_split_of_a_transformers_model(tied, expected):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, tie_word_embeddings=tied)
    model = transformers.GPT2LMHeadModel(config)
    tables = split_parameters(model)[0]
    assert names(model, tables) == ["transformer.wte.weight", *expected] and len(tables) == 1 + len(expected)
