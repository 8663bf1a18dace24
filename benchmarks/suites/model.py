"""What mHC costs a few transformer layers, and the memory that recomputation saves."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nnkit
from benchmarks.workload import TRAINING, Step, Workload

STREAMS, LAYERS, DEEP_BLOCKS = 4, 4, 32


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    tokens, width = options.tokens or 8192, options.width or 7168
    row, sizes = 2 * tokens * width, {"streams": STREAMS, "width": width}
    contenders = {"nnkit": partial(_transformer_step, residual="plain")}
    plain = Workload("model", "transformer_plain", TRAINING, tokens, {"width": width}, contenders, footprint=250 * row)
    yield plain
    for residual in ("blocks", "stack", "recompute"):
        contenders = {"nnkit": partial(_transformer_step, residual=residual)}
        yield replace(plain, name=f"transformer_mhc_{residual}", sizes=sizes, contenders=contenders, baseline=plain.key)
    for name, recompute in (("deep_stack", None), ("deep_stack_recompute", "auto")):
        contenders = {"nnkit": partial(stack_step, blocks=DEEP_BLOCKS, recompute=recompute)}
        yield Workload("model", name, TRAINING, tokens, sizes, contenders, footprint=200 * row)


def _training_step(network: nn.Module, x: Tensor) -> Step:
    return Step(lambda: network(x), [x, *network.parameters()])


def stack_step(workload: Workload, device: torch.device, blocks: int, **settings: Any) -> Step:
    streams, width = workload.sizes["streams"], workload.sizes["width"]
    layers = [nnkit.MHCBlock(nn.Identity(), width, streams=streams, device=device) for _ in range(blocks)]
    x = torch.randn(workload.tokens, streams, width, device=device, dtype=workload.dtype)
    return _training_step(nnkit.MHCStack(layers, **settings), x)


class _Attention(nn.Module):
    def __init__(self, width: int, head_size: int, **factory: Any) -> None:
        super().__init__()
        self.head_size = head_size
        self.norm = nn.RMSNorm(width, **factory)
        self.qkv = nn.ModuleList(nn.Linear(width, width, bias=False, **factory) for _ in range(3))
        self.out = nn.Linear(width, width, bias=False, **factory)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        q, k, v = (project(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for project in self.qkv)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class _FeedForward(nn.Module):
    def __init__(self, width: int, size: int, **factory: Any) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, **factory)
        self.gate = nn.Linear(width, size, bias=False, **factory)
        self.up = nn.Linear(width, size, bias=False, **factory)
        self.down = nn.Linear(size, width, bias=False, **factory)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class _Residual(nn.Module):
    def __init__(self, sublayer: nn.Module) -> None:
        super().__init__()
        self.sublayer = sublayer

    def forward(self, x: Tensor) -> Tensor:
        return x + self.sublayer(x)


def _transformer_step(workload: Workload, device: torch.device, residual: str) -> Step:
    """`residual` is "plain", or mHC as "blocks" in sequence, as a "stack", or as a stack with "recompute"."""
    width, length = workload.sizes["width"], math.gcd(workload.tokens, 4096)
    factory: dict[str, Any] = {"device": device, "dtype": workload.dtype}
    sublayers: list[nn.Module] = []
    for _ in range(LAYERS):
        # At width 7168 the feed-forward size is 18432, as in DeepSeek-V3's dense layers.
        sublayers += [
            _Attention(width, math.gcd(width, 128), **factory),
            _FeedForward(width, width * 18 // 7, **factory),
        ]
    x = torch.randn(workload.tokens // length, length, width, **factory)
    if residual == "plain":
        return _training_step(nn.Sequential(*map(_Residual, sublayers)), x)

    body: list[Any] = [nnkit.MHCBlock(sublayer, width, streams=STREAMS, device=device) for sublayer in sublayers]
    if residual != "blocks":
        body = [nnkit.MHCStack(body, recompute="auto" if residual == "recompute" else None)]
    head = nnkit.MHCHead(width, streams=STREAMS, device=device)
    return _training_step(nn.Sequential(nnkit.MHCExpand(STREAMS), *body, head), x)
