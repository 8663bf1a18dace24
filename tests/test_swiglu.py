import math

import pytest
import torch

import nnkit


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
def test_worked_values(device, gate, up, limit, expected):
    x = torch.tensor([gate, gate, up, up], device=device)
    assert nnkit.SwiGLU(limit)(x).tolist() == pytest.approx([expected] * 2, rel=1e-5)


def test_gradients():
    x = (2 * torch.randn(3, 8, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: nnkit.functional.silu_and_mul(x, 1.5), x)


def test_an_odd_width_is_refused():
    with pytest.raises(ValueError, match=r"x: expected an even last dimension, got shape \[2, 5\]"):
        nnkit.SwiGLU()(torch.ones(2, 5))
