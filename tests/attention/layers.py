"""A small layer whose every part matters."""

import torch

import nnkit

WIDTH = 16
SMALL = {"head_dim": 16, "rope_dim": 4, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8, "window": 3}
SMALL |= {"index_heads": 4, "index_dim": 8, "index_topk": 2}


@torch.no_grad()
def small_layer(device, **settings):
    layer = nnkit.CompressedAttention(WIDTH, 2, **SMALL | settings)
    for param in layer.parameters():
        param.add_(torch.randn_like(param) * param.shape[-1] ** -0.5)
    return layer.to(device)


def gradients(module):
    """Those that there are. The module is left without any."""
    found = {name: param.grad for name, param in module.named_parameters() if param.grad is not None}
    module.zero_grad()
    return found


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
