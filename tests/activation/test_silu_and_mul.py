import contextlib
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import nnkit
from tests.cases import CASES
from tests.harness import assert_matches_definition, example


def silu(value):
    return value / (1 + math.exp(-value))


@pytest.mark.parametrize(
    ("gate", "up", "limit", "expected"),
    [
        (1.0, 2.0, None, silu(1) * 2),
        (50.0, 50.0, None, 2500.0),
        (50.0, 50.0, 0, 2500.0),
        (50.0, 50.0, 10.0, silu(10) * 10),
        # The gate is capped from above only.
        (-3.0, -3.0, 1.0, silu(-3) * -1),
    ],
)
@pytest.mark.tilelang
def test_worked_values(backend, device, gate, up, limit, expected):
    x = torch.tensor([gate, gate, up, up], device=device)
    assert nnkit.SwiGLU(limit)(x).tolist() == pytest.approx([expected] * 2, rel=1e-5)


def test_gradients():
    x = (2 * torch.randn(3, 8, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: nnkit.functional.silu_and_mul(x, 1.5), x)


def test_an_odd_width_is_refused():
    with pytest.raises(ValueError, match=r"x: expected an even last dimension, got shape \[2, 5\]"):
        nnkit.SwiGLU()(torch.ones(2, 5))


@pytest.mark.tilelang
def test_gradients_at_the_limit_and_past_it(backend, device):
    x = torch.tensor([[2.0, 2.5, -2.5, 1.0, 2.0, 1.0, -2.0, -2.5]], device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(nnkit.ops.silu_and_mul(x, 2).sum(), x)
    assert (grad != 0).tolist() == [[True, False, True, True, True, True, True, False]]
    torch.testing.assert_close(grad, torch.autograd.grad(nnkit.functional.silu_and_mul(x, 2).sum(), x)[0])


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.tilelang
def test_float32_in_and_16_bits_out(out_dtype, kernel_backend, device):
    case = CASES["silu_and_mul"]
    assert_matches_definition(case, example(case, device, dtype=torch.float32) | {"out_dtype": out_dtype})


def second_derivative(function, x):
    (grad,) = torch.autograd.grad(function(x, 1.5).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


def vectorized_jacobian(function, x):
    return torch.autograd.functional.jacobian(lambda x: function(x, 1.5), x, vectorize=True)


def mapped_backward(function, x):
    out = function(x, 1.5)
    rows = torch.eye(out.numel(), device=x.device).view(-1, *out.shape)
    return torch.vmap(lambda row: torch.autograd.grad(out, x, row))(rows)


@pytest.mark.parametrize("derive", [second_derivative, vectorized_jacobian, mapped_backward])
@pytest.mark.tilelang
def test_backward_passes_that_the_kernel_lacks(derive, kernel_backend, device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    expected = derive(nnkit.functional.silu_and_mul, x)
    torch.testing.assert_close(derive(nnkit.ops.silu_and_mul, x), expected, rtol=1e-4, atol=1e-5)


def test_a_recorded_backward_runs_hooks_once(triton_backend, device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    (plain,) = torch.autograd.grad(nnkit.ops.silu_and_mul(x).sum(), x)
    x.register_hook(lambda grad: 2 * grad)
    torch.testing.assert_close(torch.autograd.grad(nnkit.ops.silu_and_mul(x).sum(), x, create_graph=True)[0], 2 * plain)


DECLINED = {
    "got float64": lambda module, x: module(x.double()),
    "write float64": lambda module, x: nnkit.ops.silu_and_mul(x, module.limit, torch.float64),
    "torch.func": lambda module, x: torch.vmap(module)(x),
    "wrapped tensor": lambda module, x: module(TwoTensor(x, x.clone())).b,
    "torch.export": lambda module, x: torch.export.export(module, (x,)).module()(x),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_auto_runs_what_the_kernels_decline(reason, triton_backend, device, monkeypatch):
    module, x = nnkit.SwiGLU(1.5), torch.randn(3, 8, device=device)
    with pytest.raises(ValueError, match=f"cannot run silu_and_mul: .*{reason}"):
        DECLINED[reason](module, x)
    monkeypatch.setattr(nnkit.backend, "_warned", set())
    warning = pytest.warns(RuntimeWarning, match=reason) if x.is_cuda else contextlib.nullcontext()
    with nnkit.use_backend("auto"), warning:
        torch.testing.assert_close(DECLINED[reason](module, x).float(), nnkit.functional.silu_and_mul(x, 1.5))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_shared_experts_run_the_kernel(autocast, triton_backend, device):
    shared, seen = nnkit.MoE(16, 16, 2, 1, limit=1.5, device=device).shared_experts, []
    shared.down_proj.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        shared(torch.randn(3, 16, device=device))
    assert seen[0].grad_fn.name() == "SiluAndMulBackward"
    assert seen[0].dtype == (torch.bfloat16 if autocast else torch.float32)


def test_the_experts_definition_runs_no_kernel(device):
    with nnkit.use_backend("tilelang"):
        assert nnkit.functional.moe_experts(**example(CASES["moe_experts"], device)).isfinite().all()


def test_make_fx_records_the_kernel(backend, device):
    traced, x = make_fx(nnkit.SwiGLU())(torch.zeros(3, 8, device=device)), torch.randn(3, 8, device=device)
    torch.testing.assert_close(traced(x), nnkit.functional.silu_and_mul(x))
