"""Sparse gradients give the dense algorithm's result, in the optimizer and in clipping."""

import contextlib
import copy
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import nnkit
from nnkit import SinkhornOptimizer
from tests.harness import assert_same_bits

ROWS = 24


def sparse_rows(ids, values, rows=ROWS):
    indices = torch.as_tensor(ids, dtype=torch.int64, device=values.device).unsqueeze(0)
    return torch.sparse_coo_tensor(indices, values, (rows, values.shape[1]), check_invariants=False)


def random_grad(param, step, count=6):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(len(param), (count,), generator=generator)
    return sparse_rows(ids, torch.randn(count, param.shape[1], generator=generator).to(param), len(param))


def table(device, dtype=torch.float32, width=8):
    return nn.Parameter(torch.randn(ROWS, width, device=device, dtype=dtype))


def momentum_of(state):
    return state["momentum_buffer"] * state["row_decay"][:, None] if "row_decay" in state else state["momentum_buffer"]


def assert_follows_the_dense_step(param, grads, momenta=None, **chosen):
    truth = nn.Parameter(param.detach().double())
    ours, dense = SinkhornOptimizer([param], 0.1, **chosen), SinkhornOptimizer([truth], 0.1, **chosen)
    dense.param_groups[0]["momentum_dtype"] = torch.float64
    for step, grad in enumerate(grads):
        param.grad, truth.grad, before = (
            grad,
            grad.double().to_dense(),
            [param.detach().clone(), truth.detach().clone()],
        )
        for optimizer in (ours, dense) if momenta else ():
            optimizer.param_groups[0]["momentum"] = momenta[step]
        ours.step()
        with nnkit.use_backend("eager"):
            dense.step()
        assert torch.equal(param.grad.double().to_dense(), truth.grad)
        assert torch.equal((param != before[0]).any(1), (truth != before[1]).any(1)), "other rows moved"
        torch.testing.assert_close(param.double(), truth, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(
        momentum_of(ours.state[param]).double(), momentum_of(dense.state[truth]), rtol=1e-5, atol=1e-6
    )
    return ours.state[param]


@pytest.mark.tilelang
@settings(max_examples=8)
@given(
    width=st.sampled_from([1, 8, 40]),
    chosen=st.fixed_dictionaries(
        {
            "momentum": st.sampled_from([0.5, 0.0, 0.95]),
            "nesterov": st.booleans(),
            "steps": st.sampled_from([3, 1, 11] if torch.cuda.is_available() else [3, 1]),
            "tau": st.sampled_from([0.3, 1e-3, 0.0]),
            "weight_decay": st.sampled_from([0.0, 0.1]),
        }
    ),
)
def test_matches_the_dense_step(width, chosen, backend, device, poisoned_allocations):
    torch.manual_seed(0)
    param = table(device, width=width)
    assert_follows_the_dense_step(param, [random_grad(param, step) for step in range(5)], **chosen)


def test_rows_wider_than_a_tile(backend, device):
    param = nn.Parameter(torch.randn(5, 8200, device=device))
    assert_follows_the_dense_step(
        param,
        [random_grad(param, step, count=2).coalesce() for step in range(2)],
        steps=3 if device.type == "cpu" else 11,
    )


@pytest.mark.tilelang
def test_a_masked_row_wakes_when_the_mean_falls(backend, device):
    param, one = table(device), torch.randn(1, 8, device=device)
    # Row 0 hides row 1, until its own momentum is cancelled.
    grads = [sparse_rows([0, 1], torch.cat([one, 1e-3 * one.flip(1)])), sparse_rows([0], -0.5 * one)]
    before = param.detach().clone()
    assert_follows_the_dense_step(param, grads, momentum=0.5, nesterov=False, tau=0.5, steps=1)
    assert (param != before).any(1).tolist() == [True, True] + [False] * (ROWS - 2)


@pytest.mark.tilelang
def test_a_momentum_schedule_and_every_kind_of_gradient(backend, device, monkeypatch):
    monkeypatch.setattr("nnkit.ops.sinkhorn.coasting.SCAN", 7)
    monkeypatch.setattr("nnkit.functional.sinkhorn.listed_rows._PIECE", 16)
    param = table(device)
    grads = [random_grad(param, step) for step in range(7)]
    grads[1], grads[2], grads[3] = grads[1].coalesce(), random_grad(param, 0, count=0), grads[3].to_dense()
    grads[5] = grads[5].to_dense().to_sparse()
    state = assert_follows_the_dense_step(param, grads, [0.9, 0.5, 0.8, 0.7, 0.9, 0.6, 0.9], steps=3, tau=0.2)
    assert state["step"] == 7


@pytest.mark.tilelang
def test_rows_that_stay_still_are_not_read(backend, device):
    param = table(device)
    optimizer = SinkhornOptimizer([param], 0.1, steps=3)
    param.grad = sparse_rows([2, 5], torch.randn(2, 8, device=device))
    optimizer.step()
    optimizer.state[param]["momentum_buffer"][8:] = torch.nan
    optimizer.step()
    assert param.isfinite().all()


@pytest.mark.tilelang(narrow=True)
def test_stochastic_rounding_draws_the_dense_steps_noise(backend, device):
    params = [nn.Parameter(torch.ones(ROWS, 64, device=device, dtype=torch.bfloat16)) for _ in range(2)]
    for param, convert in zip(params, (torch.clone, torch.Tensor.to_dense), strict=True):
        optimizer = SinkhornOptimizer([param], 5e-3, steps=3, stochastic_rounding=True, seed=3, weight_decay=0.1)
        for step in range(3):
            param.grad = convert(random_grad(param, step).coalesce())
            optimizer.step()
    assert (params[0] != 1).float().mean() > 0.2 and (params[0] != params[1]).float().mean() < 0.002


@pytest.mark.tilelang(narrow=True)
@pytest.mark.parametrize("momentum_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resume_is_bit_exact(momentum_dtype, backend, device):
    def train(optimizer, param, steps):
        for step in steps:
            param.grad = random_grad(param, step)
            optimizer.step()

    param, file = table(device, torch.bfloat16), io.BytesIO()
    chosen = {"steps": 3, "momentum": 0.3, "tau": 0.5, "stochastic_rounding": True, "momentum_dtype": momentum_dtype}
    unbroken = SinkhornOptimizer([param], 0.05, **chosen)
    train(unbroken, param, range(4))
    # The unbroken run never saves. By now, masked rows are owed some decay.
    torch.save(copy.deepcopy(unbroken).state_dict(), file)
    assert ((unbroken.state[param]["row_decay"] - 0.25).abs() < 0.25).any()
    file.seek(0)
    twin = nn.Parameter(param.detach().clone())
    resumed = SinkhornOptimizer([twin], 1.0)
    resumed.load_state_dict(torch.load(file, weights_only=True, map_location="cpu"))
    train(unbroken, param, range(4, 6))
    train(resumed, twin, range(4, 6))
    assert_same_bits([twin, resumed.state_dict()["state"]], [param, unbroken.state_dict()["state"]])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("huge", [False, True])
def test_a_distributed_checkpoint_resumes_exactly(huge, tmp_path, device, monkeypatch):
    def build(seed):
        torch.manual_seed(seed)
        embedding = nn.Embedding(200, 8, sparse=True, device=device)
        return embedding, SinkhornOptimizer(embedding.parameters(), 0.01, momentum=0.7, steps=3)

    def train(embedding, optimizer, steps):
        for step in steps:
            embedding.weight.grad = random_grad(embedding.weight, step)
            optimizer.step()
            optimizer.zero_grad()

    unbroken, saved, resumed = build(0), build(0), build(1)
    for run in (unbroken, saved):
        train(*run, range(80))
    if huge:
        # Then saving settles the decay, as it does a shard's.
        monkeypatch.setattr("nnkit.optim._saved._MOST_PACKED_ROWS", 100)
        assert "row_decay" not in unbroken[1].state_dict()["state"][0]
    dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=tmp_path)
    loaded = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    for run in (unbroken, saved, resumed):
        train(*run, range(80, 90))
        assert_same_bits([run[0].weight, *run[1].state.values()], [unbroken[0].weight, *unbroken[1].state.values()])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_into_tables_in_another_order(tmp_path):
    def build(order):
        tables = nn.ModuleList(nn.Embedding(ROWS, 8) for _ in range(3))
        return tables, SinkhornOptimizer([tables[index].weight for index in order], 0.1, momentum=0.3, tau=0.5)

    saved, loaded = build([0, 1, 2]), build([2, 0, 1])
    for step in range(6):
        for index, table in enumerate(saved[0]):
            grad = random_grad(table.weight, 10 * index + step)
            table.weight.grad = grad if index < 2 else grad.to_dense()
        saved[1].step()
    dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*loaded), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*loaded, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same_bits(*([optimizer.state[table.weight] for table in tables] for tables, optimizer in (saved, loaded)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_format_version_2_loads(tmp_path):
    embedding, state = (
        nn.Embedding(ROWS, 8, sparse=True),
        {"momentum_buffer": torch.randn(ROWS, 8), "step": torch.tensor(5)},
    )
    group = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "steps": 3, "tau": 1e-3, "gamma": 0.18, "eps": 1e-20}
    group |= {"weight_decay": 0.0, "momentum_dtype": torch.float32, "stochastic_rounding": False, "seed": 0}
    saved = {"state": {"weight": state}, "param_groups": [group | {"format_version": 2, "params": ["weight"]}]}
    dcp.save({"o": saved}, checkpoint_id=tmp_path)
    optimizer = SinkhornOptimizer(embedding.parameters(), 1.0)
    loaded = {"o": get_state_dict(embedding, optimizer)[1]}
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(embedding, optimizer, model_state_dict=embedding.state_dict(), optim_state_dict=loaded["o"])
    assert_same_bits(optimizer.state[embedding.weight], state)
    assert {name: optimizer.param_groups[0][name] for name in group} == group


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_a_dense_table_loads_into_a_sparse_one(tmp_path):
    def build(sparse):
        layer = nnkit.Engram(8, 20, row_width=8, sparse=sparse)
        return layer, SinkhornOptimizer(nnkit.split_parameters(layer)[0], 0.01)

    dense, sparse = build(False), build(True)
    dense[0].embed.weight.grad = torch.randn(20, 8)
    dense[1].step()
    dcp.save(dict(zip("mo", get_state_dict(*dense), strict=True)), checkpoint_id=tmp_path)
    loaded = dict(zip("mo", get_state_dict(*sparse), strict=True))
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(*sparse, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    assert_same_bits(sparse[1].state_dict()["state"], dense[1].state_dict()["state"])


def test_a_search_for_token_embeddings_passes_over_a_sparse_table():
    assert not any(isinstance(module, nn.Embedding) for module in nnkit.Engram(8, 20, sparse=True).modules())


def test_a_loaded_state_dict_stays_as_it_was():
    param = nn.Parameter(torch.ones(4, 8))
    optimizer, param.grad = SinkhornOptimizer([param], 0.01), torch.ones(4, 8)
    optimizer.step()
    saved = optimizer.state_dict()
    before = copy.deepcopy(saved["state"])
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert_same_bits(saved["state"], before)


def test_a_row_stops_where_the_dense_step_loses_it():
    param = table("cpu")
    optimizer = SinkhornOptimizer([param], 0.1, momentum=0.1, tau=0.0, steps=1)
    for step in range(30):
        param.grad, before = random_grad(param, step, count=0 if step else 3), param.detach().clone()
        optimizer.step()
        assert torch.equal(param, before) == (step > 22) or 20 < step < 25


@pytest.mark.tilelang
def test_state_of_format_version_1_continues(backend, device):
    param, buffer = table(device), torch.randn(ROWS, 8)
    group = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "steps": 3, "tau": 1e-3, "gamma": 0.18, "eps": 1e-20}
    group |= {"weight_decay": 0.0, "momentum_dtype": torch.float32, "stochastic_rounding": False, "seed": 0}
    saved = {
        "state": {0: {"momentum_buffer": buffer, "step": torch.tensor(5)}},
        "param_groups": [group | {"format_version": 1, "params": [0]}],
    }
    optimizer, expected = SinkhornOptimizer([param], 1.0), param.detach().cpu().clone()
    optimizer.load_state_dict(saved)
    param.grad = random_grad(param, 0)
    optimizer.step()
    nnkit.functional.sinkhorn_update(expected, param.grad.to_dense().cpu(), buffer, 0.1, momentum=0.9, steps=3)
    torch.testing.assert_close(param.cpu(), expected)
    assert optimizer.state[param]["step"] == 6 and optimizer.state_dict()["param_groups"][0]["format_version"] == 3

    halved = optimizer.state_dict()
    halved["state"] = {0: {name: value for name, value in halved["state"][0].items() if name != "row_decay"}}
    with pytest.raises(TypeError, match="row_decay: expected a tensor"):
        optimizer.load_state_dict(halved)


@pytest.mark.parametrize(("row", "value"), [(ROWS, 1.0), (-1, 1.0), (3, math.nan), (3, 1e18)])
def test_a_faulty_gradient_changes_nothing_on_a_cpu(row, value):
    params = [table("cpu"), table("cpu")]
    optimizer = SinkhornOptimizer(params, 0.1)
    for param in params:
        param.grad = random_grad(param, 0)
    optimizer.step()
    before = copy.deepcopy([params, optimizer.state_dict()["state"]])
    params[1].grad = sparse_rows([row] * 1000, torch.full((1000, 8), value))
    with contextlib.nullcontext() if row == 3 else pytest.raises(ValueError, match=r"^grad: expected"):
        optimizer.step()
    assert optimizer.skipped_steps == (row == 3)
    assert_same_bits([params, optimizer.state_dict()["state"]], before)


@pytest.mark.large
def test_a_large_step_repeats_its_bits_in_little_scratch(triton_backend, device):
    results = []
    for _ in range(2):
        param = nn.Parameter(torch.zeros(2**22, 256, device=device))
        optimizer = SinkhornOptimizer([param], 0.1)
        for step in range(3):
            grad = random_grad(param, step, count=2**15)
            # Most of it lands on a few rows.
            param.grad = sparse_rows(
                grad._indices()[0] >> torch.arange(2**15, device=device) % 22, grad._values(), 2**22
            )
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            optimizer.step()
        assert torch.cuda.max_memory_allocated() - before < 1.5 * grad._values().nbytes
        results.append(param.detach())
    assert torch.equal(*results)


@pytest.mark.tilelang
@pytest.mark.parametrize("norm_type", [2.0, 1, "inf"])
@pytest.mark.parametrize("max_norm", [torch.tensor(0.5), math.inf])
def test_clipping_matches_torchs_on_the_dense_gradients(norm_type, max_norm, backend, device):
    params = [table(device) for _ in range(5)]
    repeats = sparse_rows([3, 7, 3, 3], torch.randn(4, 8, device=device))
    grads = [repeats, torch.randn_like(params[0]), repeats.to_dense().to_sparse(), random_grad(params[0], 0, count=0)]
    twins = copy.deepcopy(params)
    for param, twin, grad in zip(params, twins, grads, strict=False):
        param.grad, twin.grad = grad, grad.to_dense().clone()
    total = nnkit.clip_grad_norm_(iter(params + params[:2]), max_norm, norm_type)
    torch.testing.assert_close(total, nn.utils.clip_grad_norm_(twins, max_norm, norm_type))
    torch.testing.assert_close([grad.to_dense() for grad in grads], [twin.grad for twin in twins[:4]])


def test_clipping_sums_repeats_unrounded_and_spans_devices(device):
    params = [table(device), table("cpu", torch.bfloat16, width=1)]
    params[0].grad = torch.zeros_like(params[0])
    params[1].grad = sparse_rows([4] * 1024, torch.ones(1024, 1, dtype=torch.bfloat16))
    assert nnkit.clip_grad_norm_(params, 2.0) == 1024 and params[1].grad.to_dense()[4] == 2


def test_clipping_refuses_before_it_scales():
    param = table("cpu")
    assert nnkit.clip_grad_norm_(param, 1.0) == 0
    param.grad = sparse_rows([1, 1], torch.tensor([[math.inf] * 8, [1.0] * 8]))
    with pytest.raises(RuntimeError, match="non-finite"):
        nnkit.clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    for name, arguments in (("max_norm", (-1.0,)), ("max_norm", (math.nan,)), ("norm_type", (1.0, 0))):
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            nnkit.clip_grad_norm_(param, *arguments)
    assert (param.grad._values()[1] == 1).all()
