"""Muon: what sets it apart from the other optimizers, and the faults that other libraries shipped."""

import copy
import math

import pytest
import torch
from torch import nn

import nnkit
from nnkit import Muon
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS
from tests.every_module.harness import through_a_file
from tests.harness import assert_same_bits

pytestmark = [
    pytest.mark.usefixtures("poisoned_allocations"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:(triton|numpy)"),
]
# The interpreter's time goes by products.
QUICK = {"coefficients": DEEPSEEK_STEPS[:2]}


def stepped(weights, grads, lr=0.1, **settings):
    """`grads` has a list for each step."""
    params = [nn.Parameter(weight.clone()) for weight in weights]
    optimizer = Muon(params, lr, **settings)
    for own in grads:
        for param, grad in zip(params, own, strict=True):
            param.grad = grad.clone()
        optimizer.step()
    return params, optimizer


def test_the_defaults_are_deepseeks_algorithm():
    weight, *grads = torch.randn(4, 6, 10, dtype=torch.float64)
    (param,), _ = stepped([weight], [[grad] for grad in grads], momentum_dtype=torch.float64)
    momentum = torch.zeros_like(weight)
    for grad in grads:
        momentum = 0.95 * momentum + grad
        update = nnkit.functional.orthogonalize(0.95 * momentum + grad)
        weight = (1 - 0.1 * 0.1) * weight - 0.1 * 0.18 * math.sqrt(10) * update
    torch.testing.assert_close(param.data, weight)


@pytest.mark.tilelang
def test_with_its_settings_it_follows_torchs_muon(backend, device):
    weight, *grads = torch.randn(3, 24, 40, device=device)
    settings = {"gamma": 0.2, "coefficients": DEEPSEEK_STEPS[:5]}
    (ours,), _ = stepped([weight], [[grad] for grad in grads], **settings)
    theirs = nn.Parameter(weight.clone())
    optimizer = torch.optim.Muon([theirs], 0.1, adjust_lr_fn="match_rms_adamw")
    for theirs.grad in grads:
        optimizer.step()
    # It multiplies in bfloat16.
    assert (ours - theirs).norm() < 0.02 * (ours - weight).norm()


@pytest.mark.parametrize("split", [8, [4, 4, 8]], ids=str)
@pytest.mark.tilelang
def test_fused_and_stacked_matrices_move_as_they_would_apart(split, backend, device):
    weight, grad = torch.randn(2, 2, 16, 24, device=device)

    def apart(tensor):
        return [part for expert in tensor for part in expert.split(split)]

    (fused,), _ = stepped([weight], [[grad]], split_rows=split, **QUICK)
    alone = [stepped([own], [[its]], **QUICK)[0][0] for own, its in zip(apart(weight), apart(grad), strict=True)]
    # A library's products may sum in an order that follows the batch.
    tolerance = 0 if backend == "triton" else 1e-6 if device.type == "cpu" else 2e-3
    torch.testing.assert_close(apart(fused), alone, rtol=0, atol=tolerance)


def test_equal_shapes_share_batches_that_change_no_bit(triton_backend, device, monkeypatch):
    weights = [torch.randn(shape, device=device).bfloat16() for shape in [(3, 16, 32), (32, 16), (16, 32), (2, 16, 32)]]
    grads, batches = [[torch.randn_like(weight) for weight in weights]], []
    iterate = nnkit.optim._matrix_steps.orthogonalize_

    def watched(backend, matrices, coefficients):
        batches.append(tuple(matrices.shape))
        iterate(backend, matrices, coefficients)

    monkeypatch.setattr("nnkit.optim._matrix_steps.orthogonalize_", watched)
    whole, _ = stepped(weights, grads, **QUICK)
    assert batches == [(6, 16, 32), (1, 32, 16)]
    for limit in ("_MOST_SCRATCH", "_MOST_ON_A_CPU"):
        monkeypatch.setattr(f"nnkit.optim._matrix_steps.{limit}", 2 * 10 * 16 * 32)
    assert_same_bits(stepped(weights, grads, **QUICK)[0], whole)
    assert batches[2:] == [(2, 16, 32)] * 3 + [(1, 32, 16)]


@pytest.mark.tilelang
def test_the_gradients_scale_does_not_matter(backend, device):
    weight, *grads = torch.randn(3, 8, 24, device=device)
    plain, *scaled = (
        stepped([weight], [[grad * scale] for grad in grads], **QUICK)[0] for scale in (1, 2.0**-90, 2.0**120)
    )
    assert_same_bits(scaled, [plain, plain])


@pytest.mark.tilelang
def test_a_zero_gradient_only_decays(backend, device):
    weight = torch.randn(8, 24, device=device)
    (param,), optimizer = stepped([weight], [[torch.zeros_like(weight)]], **QUICK)
    torch.testing.assert_close(param.data, 0.99 * weight)
    assert optimizer.skipped_steps == 0


def test_an_idle_matrix_comes_to_rest():
    """Rounding leaves its momentum at a few subnormal spacings for ever."""
    (param,), optimizer = stepped([torch.ones(8, 8)], [[torch.randn(8, 8)]], weight_decay=0.0)
    optimizer.state[param]["momentum_buffer"].sign_().mul_(9 * 2.0**-149)
    before = param.clone()
    param.grad.zero_()
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].all() and torch.equal(param, before)


@pytest.mark.tilelang(narrow=True)
def test_without_nesterov_a_16_bit_momentum_is_not_normalised(backend, device):
    weight, grad = torch.randn(2, 8, 24, device=device).bfloat16()
    settings = {"nesterov": False, "momentum": 0.5, "momentum_dtype": torch.bfloat16}
    (param,), optimizer = stepped([weight], [[grad]], **settings, **QUICK)
    assert_same_bits([optimizer.state[param]["momentum_buffer"], param.grad], [grad / 2, grad])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.tilelang(narrow=True)
def test_16_bit_parameters_keep_learning(dtype, backend, device):
    ones = torch.ones(64, 64, device=device)
    # Each step is a fiftieth of the spacing below 1.
    lr, settings = torch.finfo(dtype).eps / 100, {"gamma": 8.0, "weight_decay": 0.0, "coefficients": [(1.0, 0.0, 0.0)]}
    (param,), _ = stepped([ones.to(dtype)], [[ones.to(dtype)]] * 6, lr, **settings)
    assert (1 - param.float()).mean().item() == pytest.approx(6 * lr, rel=0.15)
    # The noise differs from step to step, or the same few would take every one.
    assert (param != 1).float().mean() > 0.09
    assert (stepped([ones.to(dtype)], [[ones.to(dtype)]], lr, stochastic_rounding=False, **settings)[0][0] == 1).all()


@pytest.mark.parametrize("fault", [math.nan, -math.inf])
@pytest.mark.tilelang(narrow=True)
def test_a_step_that_is_not_finite_is_skipped_whole(fault, backend, device):
    weights = list(torch.randn(2, 8, 24, device=device).half())
    good, bad = ([torch.randn_like(weight) for weight in weights] for _ in range(2))
    bad[1][3, 5] = fault
    runs = [stepped(weights, grads, **QUICK) for grads in ([good, bad], [good])]
    assert_same_bits(*([params, optimizer.state_dict()["state"]] for params, optimizer in runs))
    assert runs[0][1].skipped_steps == 1


def test_it_resumes_bit_for_bit_in_its_own_dtypes():
    weights = [torch.randn(2, 8, 24).bfloat16()]
    grads = [[torch.randn_like(weights[0])] for _ in range(3)]
    params, optimizer = stepped(weights, grads[:2], split_rows=[2, 6], seed=3, **QUICK)
    twins = copy.deepcopy(params)
    resumed = Muon(twins, 1.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    twins[0].grad = grads[2][0]
    resumed.step()
    unbroken = stepped(weights, grads, split_rows=[2, 6], seed=3, **QUICK)
    assert_same_bits([twins, resumed.state_dict()["state"]], [unbroken[0], unbroken[1].state_dict()["state"]])


def test_another_optimizers_state_is_refused():
    (param,), optimizer = stepped([torch.ones(8, 8)], [[torch.randn(8, 8)]])
    tables = nnkit.SinkhornOptimizer([param], 0.1)
    for target, source in ((optimizer, tables), (tables, optimizer), (optimizer, torch.optim.Muon([param]))):
        with pytest.raises(ValueError, match="state_dict: expected"):
            target.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((8,), {}, "parameter 0: expected matrices.*HybridOptimizer"),
        ((8, 0), {}, "parameter 0: expected shape"),
        ((8, 4), {"split_rows": 3}, "split_rows: expected parts that make up the 8 rows"),
        ((8, 4), {"split_rows": [4, 3]}, "split_rows: expected parts that make up the 8 rows"),
        ((8, 4), {"split_rows": 0}, "split_rows: expected at least 1"),
        ((8, 4), {"coefficients": (3.4, -4.8, 2.0)}, "coefficients, each step: expected a list"),
        ((8, 4), {"momentum": 1.0}, "momentum: expected"),
        ((8, 4), {"group": "world"}, "group: expected a ProcessGroup"),
    ],
)
def test_faulty_arguments(shape, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Muon([nn.Parameter(torch.ones(shape))], 0.1, **settings)


@pytest.mark.large
def test_a_stack_past_2_to_the_31_elements_in_bounded_scratch(triton_backend, device):
    param = nn.Parameter(torch.zeros(320, 2560, 3072, dtype=torch.bfloat16, device=device))
    param.grad = torch.randn_like(param)
    settings = {"momentum_dtype": torch.bfloat16, "stochastic_rounding": False}
    optimizer = Muon([param], 0.1, **settings)
    optimizer.step()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before <= 2**31
    (last,), _ = stepped([torch.zeros_like(param[-1])], [[param.grad[-1]]] * 2, **settings)
    assert_same_bits(param[-1], last)
