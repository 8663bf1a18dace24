"""FlopCounterMode sees the experts' products."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nnkit import MoE

WIDTH, SIZE, EXPERTS, TOP_K = 32, 16, 4, 2


@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.tilelang
def test_an_moe_counts_as_its_linear_layers_would(tokens, frozen, backend, device):
    moe = MoE(WIDTH, SIZE, EXPERTS, TOP_K, device=device).requires_grad_(not frozen)
    x = torch.randn(tokens, WIDTH, device=device, requires_grad=True)
    # The router, and three matrices for each routed expert and the shared one.
    forward = 2 * tokens * WIDTH * (EXPERTS + 3 * SIZE * (TOP_K + 1))
    with FlopCounterMode(display=False) as counter:
        y = moe(x)
    assert counter.get_total_flops() == forward
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == (1 if frozen else 2) * forward
