"""What `print(HybridOptimizer(...))` shows."""

from torch import nn

from nnkit import HybridOptimizer
from tests.optim.test_recipe import linear, nano_gpt


def test_a_deep_model_prints_in_few_lines():
    model = nano_gpt(60)
    for index, block in enumerate(model.h):
        block.mlp = nn.ModuleList(linear(8, 6) for _ in range(4)) if index else None
        block.indexer = linear(8, 2) if index % 2 else None
    model.h[7].ln.requires_grad_(False)
    printed = str(HybridOptimizer(model, 0.01, overrides={"sinkhorn": {"lr_factor": 2, "nesterov": False}}))
    assert printed.splitlines() == [
        "HybridOptimizer(",
        "  max_grad_norm=1.0, balance_rate=0.001, routers=0",
        "  muon: 11,520 values, lr=0.01, weight_decay=0.1, split_rows=4 × 4 + 1 × 8",
        "    h.{0-59}.attn.c_attn.weight [24, 8]",
        "  muon: 15,648 values, lr=0.01, weight_decay=0.1",
        "    h.{0-59}.attn.c_proj.weight [8, 8]",
        "    h.{1-59}.mlp.{0-3}.weight [6, 8]",
        "    h.{1,3,5,…,59}.indexer.weight [2, 8]",
        "  sinkhorn: 320 values, lr=0.01, lr_factor=2, nesterov=False, weight_decay=0",
        "    wte.weight [20, 8]",
        "    lm_head.weight [20, 8]",
        "  adamw: 2,072 values, lr=0.01, weight_decay=0",
        "    wpe.weight [20, 8]",
        "    h.{0-6,8-59}.ln.bias [8]",
        "    h.{0-59}.attn.c_attn.bias [24]",
        "  adamw: 472 values, lr=0.01, weight_decay=0.1",
        "    h.{0-6,8-59}.ln.weight [8]",
        "  not trained:",
        "    h.7.ln.weight [8]",
        "    h.7.ln.bias [8]",
        ")",
    ]
