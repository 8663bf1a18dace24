"""HybridOptimizer's step: against the parts that it replaces, and inside the loops that users write."""

import copy
import math
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import nnkit
from nnkit import HybridOptimizer
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS
from tests.examples.runs import forbidden_syncs
from tests.harness import assert_same_bits
from tests.sinkhorn.test_optimizer_faults import MemoryLimit, cuda_memory_limit

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(triton|numpy)")

VOCABULARY, WIDTH = 24, 16


class Model(nn.Module):
    def __init__(self, **table):
        super().__init__()
        self.embed, self.hash = nn.Embedding(VOCABULARY, WIDTH), nnkit.NgramHash(VOCABULARY, 30, max_ngram=2, heads=1)
        self.memory = nnkit.Engram(WIDTH, self.hash.num_rows[0], max_ngram=2, heads=1, row_width=8, streams=1, **table)
        self.norm, self.moe = nn.LayerNorm(WIDTH), nnkit.MoE(WIDTH, WIDTH, 4, 2, shared_experts=0)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.memory(self.embed(ids).unsqueeze(-2), self.hash(ids)[0]).squeeze(-2)
        logits = self.lm_head(x + self.moe(self.norm(x)))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.roll(1, -1).flatten())


def build(device="cpu", dtype=torch.float32, table=(), lr=0.02, **settings):
    torch.manual_seed(0)
    model = Model(**dict(table)).to(device, dtype)
    return model, HybridOptimizer(model, lr, **settings)


def batch(seed, device="cpu"):
    return torch.randint(VOCABULARY, (4, 32), generator=torch.Generator().manual_seed(seed)).to(device)


def backward(model, seed, scale=1.0):
    model.zero_grad()
    (scale * model(batch(seed, model.lm_head.weight.device))).backward()


def train(model, optimizer, seeds):
    for seed in seeds:
        backward(model, seed)
        optimizer.step()


def everything(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("max_grad_norm", [0.05, None])
def test_it_is_the_recipe_put_together_by_hand(sparse, max_grad_norm):
    settings = {"max_grad_norm": max_grad_norm, "balance_rate": 0.03, "weight_decay": 0.2}
    model, optimizer = build("cpu", torch.float64, {"sparse": sparse}, **settings)
    twin = copy.deepcopy(model)
    memory, experts = twin.memory, twin.moe.experts
    fused = {"params": [memory.wkv.weight, experts.gate_up_proj], "split_rows": WIDTH}
    tables = [{"params": [twin.embed.weight, twin.lm_head.weight]}, {"params": [memory.embed.weight], "lr": 0.1}]
    norms = [twin.norm.weight, *memory.gate.parameters()]
    others = [{"params": norms, "weight_decay": 0.2}, {"params": [twin.norm.bias], "weight_decay": 0}]
    parts = [
        nnkit.Muon([fused, {"params": [experts.down_proj, twin.moe.gate.weight]}], 0.02, weight_decay=0.2),
        nnkit.SinkhornOptimizer(tables, 0.02),
        torch.optim.AdamW(others, 0.02, betas=(0.9, 0.95), eps=1e-20),
    ]
    # Only a factor that changes shows in updates that ignore their gradient's scale.
    for seed, scale in enumerate([0.01, 30.0, 1.0]):
        for each in (model, twin):
            backward(each, seed, scale)
        optimizer.step()
        norm = nnkit.clip_grad_norm_(twin.parameters(), max_grad_norm or math.inf)
        for part in parts:
            part.step()
        loads = nnkit.balance_experts(twin, 0.03)
        torch.testing.assert_close(optimizer.grad_norm, norm, rtol=1e-5, atol=0)
        assert_same_bits(optimizer.expert_load["moe.gate"].counts, loads["moe.gate"].counts)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)
    assert model.moe.gate.e_score_correction_bias.any()


def test_the_kernels_clip_as_the_definitions_do(triton_backend, device):
    model = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 4), nn.LayerNorm(4, dtype=torch.bfloat16)).to(device)
    optimizer = HybridOptimizer(model, 0.1, overrides={"1.weight": {"coefficients": DEEPSEEK_STEPS[:1]}})
    grads = [torch.randn_like(param) for param in model.parameters()]
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.grad = grad.clone()
    optimizer.step()
    norm = torch.cat([grad.float().flatten() for grad in grads]).norm()
    for param, grad in zip(model.parameters(), grads, strict=True):
        state = optimizer.state[param]
        mean = state["exp_avg"] / 0.1 if "exp_avg" in state else state["momentum_buffer"] / 0.05
        torch.testing.assert_close(mean, grad.float() / norm)


@pytest.mark.parametrize("faulty", ["moe.experts.down_proj", "memory.embed.weight", "norm.bias"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_that_is_not_finite_is_skipped_whole(faulty, dtype, device):
    run, clean = build(device, dtype), build(device, dtype)
    for each in (run, clean):
        train(*each, [0])
    backward(run[0], 1)
    run[0].get_parameter(faulty).grad.view(-1)[3] = math.nan
    run[1].step()
    assert_same_bits(everything(*run), everything(*clean))
    assert run[1].skipped_steps == 1 and run[1].grad_norm.isnan()
    # Nor does its load count in the next step.
    with pytest.warns(RuntimeWarning, match="HybridOptimizer skipped a step"):
        train(*run, [2])
    train(*clean, [2])
    assert_same_bits(everything(*run), everything(*clean))


def assert_retries(run, clean, limited, limits):
    for seed in range(2):
        backward(run[0], seed)
        before = everything(*run)
        for limit in limits:
            try:
                with limited(limit):
                    run[1].step()
                break
            except torch.OutOfMemoryError:
                assert_same_bits(everything(*run), before)
        assert limit > limits[0]
        train(*clean, [seed])
        assert_same_bits(everything(*run), everything(*clean))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", ["muon", "adamw"])
def test_a_step_that_runs_out_of_memory_can_be_retried(rule, dtype, monkeypatch):
    # The margin for small tensors would hide a bound that is too low.
    monkeypatch.setattr("nnkit.optim._steps._SMALL_POOL", (4096,))
    runs = [build(dtype=dtype, overrides={"*": rule}) for _ in range(2)]
    assert_retries(*runs, MemoryLimit, [int(2**10 * 1.15**power) for power in range(70)])


@pytest.mark.gpu
def test_a_step_that_runs_out_of_gpu_memory_can_be_retried(device, monkeypatch):
    monkeypatch.setitem(globals(), "WIDTH", 1024)
    assert_retries(*[build(device, torch.bfloat16) for _ in range(2)], cuda_memory_limit, range(0, 2**30, 2**21))


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine to a floor": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 2, eta_min=0.01),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.05, step_size_up=3),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_under_a_scheduler_engram_keeps_five_times_the_rate(scheduler):
    model, optimizer = build()
    schedule, tables = SCHEDULERS[scheduler](optimizer), (model.lm_head.weight, model.memory.embed.weight)
    for seed in range(3):
        before, rate = copy.deepcopy(tables), optimizer.param_groups[0]["lr"]
        train(model, optimizer, [seed])
        schedule.step()
        sizes = [(new - old).square().mean(1).sqrt().max().item() for new, old in zip(tables, before, strict=True)]
        assert sizes == pytest.approx([0.18 * rate, 0.18 * 5 * rate], rel=1e-3)
    assert rate != 0.02


def test_a_rate_in_a_tensor_follows_a_scheduler_once_or_else_its_holder():
    held, number = torch.tensor(2.0**-4), build(lr=2.0**-5)
    filled, scheduled = build(lr=held), build(lr=held.clone())
    held /= 2
    plateau = lr_scheduler.ReduceLROnPlateau(scheduled[1], factor=0.5, patience=0)
    for loss in (1.0, 2.0):
        plateau.step(loss)
    for run in (number, filled, scheduled):
        train(*run, [0])
        torch.testing.assert_close(run[0].state_dict(), number[0].state_dict())


def test_accumulated_batches_make_one_step():
    (model, optimizer), whole = build(dtype=torch.float64), build(dtype=torch.float64)
    for half in batch(0).chunk(2):
        (model(half) / 2).backward()
    optimizer.step()
    train(*whole, [0])
    assert optimizer.expert_load["moe.gate"].counts.sum() == 2 * batch(0).numel()
    torch.testing.assert_close(model.state_dict(), whole[0].state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("table", [{}, {"sparse": True}, {"sparse": True, "storage": "host"}], ids=str)
def test_a_grad_scaler_changes_nothing_and_its_overflows_are_quiet(unscale_first, table, device):
    settings = {"table": table, "max_grad_norm": 0.05}
    (model, optimizer), plain = build(device, **settings), build(device, **settings)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10)
    for seed, fault in ((0, 1), (1, math.inf), (2, 1)):
        model.zero_grad()
        scaler.scale(fault * model(batch(seed, device))).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "HybridOptimizer")
            scaler.step(optimizer)
        scaler.update()
    train(*plain, [0, 2])
    assert scaler.get_scale() == 2.0**9 and optimizer.skipped_steps == 1
    assert_same_bits([optimizer.grad_norm, model.state_dict()], [plain[1].grad_norm, plain[0].state_dict()])


@pytest.mark.tilelang
def test_a_tables_gradient_is_scaled_in_float32_and_stays(backend, device):
    """Unscaled in float16, this one would vanish. It is expanded, so it cannot be written either."""
    dtype = torch.float32 if backend == "tilelang" and device.type == "cpu" else torch.float16
    table = nn.Embedding(8, 16, device=device, dtype=dtype)
    optimizer = HybridOptimizer(table, 0.1)
    table.weight.grad = torch.full((), 2.0**-8, device=device, dtype=dtype).expand(8, 16)
    # As GradScaler sets it.
    optimizer.grad_scale = torch.tensor(2.0**24, device=device)
    optimizer.step()
    momentum = optimizer.state[table.weight]["momentum_buffer"]
    torch.testing.assert_close(momentum, torch.full_like(momentum, 0.05 * 2.0**-32), atol=0, rtol=1e-5)


def test_a_failed_step_under_a_grad_scaler_can_be_retried():
    (model, optimizer), plain, scaler = build(), build(), torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(0))).backward()
    failing = mock.patch("nnkit.optim._base._reserve_scratch", side_effect=torch.OutOfMemoryError)
    with failing, pytest.raises(torch.OutOfMemoryError):
        scaler.step(optimizer)
    scaler.step(optimizer)
    train(*plain, [0])
    assert_same_bits(everything(model, optimizer), everything(*plain))


def test_a_step_works_compiled_and_in_inference_mode():
    (model, optimizer), plain = build(), build()
    torch.compiler.reset()
    steps = [torch.inference_mode()(optimizer.step), torch.compile(optimizer.step, backend="aot_eager")]
    for seed, step in enumerate(steps):
        backward(model, seed)
        step()
    train(*plain, [0, 1])
    assert_same_bits(everything(model, optimizer), everything(*plain))


def test_a_router_that_is_added_later_is_balanced():
    model = nn.Sequential(nn.Linear(8, 8))
    optimizer = HybridOptimizer(model, 0.02)
    optimizer.add_param_group({"params": model.append(nnkit.MoE(8, 8, 4, 2))[1].parameters()})
    model(torch.randn(9, 8)).sum().backward()
    optimizer.step()
    assert optimizer.expert_load["1.gate"].counts.sum() == 18 and model[1].gate.e_score_correction_bias.any()


@pytest.mark.tilelang(narrow=True)
def test_a_16_bit_norm_keeps_learning(backend, device):
    model = nn.LayerNorm(4096, bias=False, device=device, dtype=torch.bfloat16)
    optimizer = HybridOptimizer(model, 1e-4, weight_decay=0.0)
    for _ in range(10):
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
    assert (1 - model.weight.float()).mean().item() == pytest.approx(1e-3, rel=0.1)


def test_a_frozen_router_is_measured_and_keeps_its_bias():
    model = Model()
    model.moe.gate.requires_grad_(False)
    train(model, optimizer := HybridOptimizer(model, 0.02), [0])
    assert optimizer.expert_load["moe.gate"].counts.any() and not model.moe.gate.e_score_correction_bias.any()


@pytest.mark.parametrize("change", ["thawed", "replaced"])
def test_a_parameter_that_would_not_learn_is_an_error(change):
    model = Model()
    model.norm.requires_grad_(change != "thawed")
    optimizer = HybridOptimizer(model, 0.02)
    model.norm = model.norm.requires_grad_() if change == "thawed" else nn.LayerNorm(WIDTH)
    before = everything(model, optimizer)
    with pytest.raises(ValueError, match=r"parameter norm\.weight: expected it in a group"):
        train(model, optimizer, [0])
    assert_same_bits(everything(model, optimizer), before)
    optimizer.add_param_group({"params": model.norm.parameters()})
    optimizer.step()
    assert model.norm.bias.any()


def test_a_closure_gives_the_loss():
    (model, optimizer), plain = build(), build()
    assert optimizer.step(lambda: backward(model, 0) or "loss") == "loss"
    train(*plain, [0])
    assert_same_bits(everything(model, optimizer), everything(*plain))


@pytest.mark.parametrize(
    "settings", [{"lr": -1.0}, {"weight_decay": -1}, {"max_grad_norm": 0.0}, {"balance_rate": math.nan}], ids=str
)
def test_faulty_settings(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))}: expected"):
        build(**settings)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_dense_step_never_waits(dtype, device):
    model, optimizer = build(device, dtype)
    scaler = torch.amp.GradScaler()
    for seed in range(3):
        model.zero_grad()
        scaler.scale(model(batch(seed, device))).backward()
        with forbidden_syncs():
            scaler.step(optimizer) if seed == 2 and dtype == torch.float32 else optimizer.step()
    assert optimizer.skipped_steps == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("as_tensor", [False, True], ids=["number", "tensor"])
def test_a_cuda_graph_of_the_whole_step_follows_the_schedule_and_skips(as_tensor, dtype, device):
    def run(graphed):
        model, optimizer = build(device, dtype, lr=torch.tensor(0.02, device=device) if as_tensor else 0.02)
        schedule, graph = SCHEDULERS["lambda"](optimizer), torch.cuda.CUDAGraph()
        ids, fault, norms = batch(0, device), torch.ones((), device=device), []

        def step():
            model.zero_grad()
            (fault * model(ids)).backward()
            optimizer.step()

        for seed in range(5):
            ids.copy_(batch(seed)), fault.fill_(math.inf if seed == 3 else 1)
            if graphed and seed == 1:
                optimizer.load_state_dict(optimizer.state_dict())
                with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                    step()
            # A ragged batch, for one, is stepped outside the graph.
            graph.replay() if graphed and seed not in (0, 2) else step()
            schedule.step()
            norms.append(optimizer.grad_norm.nan_to_num())
        assert optimizer.skipped_steps == 1
        return [everything(model, optimizer), norms, optimizer.expert_load["moe.gate"].counts.clone()]

    with torch.cuda.stream(torch.cuda.Stream()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HybridOptimizer skipped")
        assert_same_bits(run(graphed=True), run(graphed=False))


@pytest.mark.gpu
def test_a_graph_of_the_first_step_is_refused(device):
    model, optimizer = build(device)
    backward(model, 0)
    with pytest.raises(ValueError, match="before a CUDA graph is captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
