"""Steps made of modules: stacks of mHC blocks, and a few transformer layers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nnkit
from benchmarks.workload import Step, Workload

STREAMS = 4


def _training_step(network: nn.Module, x: Tensor) -> Step:
    return Step(lambda: network(x), [x, *network.parameters()])


def stack_step(workload: Workload, device: torch.device, blocks: int, **settings: Any) -> Step:
    streams, width = workload.sizes["streams"], workload.sizes["width"]
    layers = [nnkit.MHCBlock(nn.Identity(), width, streams=streams, device=device) for _ in range(blocks)]
    x = torch.randn(workload.tokens, streams, width, device=device, dtype=workload.dtype)
    return _training_step(nnkit.MHCStack(layers, **settings), x)


@dataclass(frozen=True)
class Layers:
    """At width 7168 the feed-forward size is 18432, as in DeepSeek-V3's dense layers."""

    layers: int
    sequence_length: int
    head_size: int
    ffn_size: int
    attention: str = "causal SDPA"
    ffn: str = "dense SwiGLU"

    @classmethod
    def at(cls, tokens: int, width: int) -> "Layers":
        return cls(4, math.gcd(tokens, 4096), math.gcd(width, 128), width * 18 // 7)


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


def transformer_step(workload: Workload, device: torch.device, residual: str) -> Step:
    """`residual` is "plain", or mHC as "blocks" in sequence, as a "stack", or as a stack with "recompute"."""
    width = workload.sizes["width"]
    sizes = Layers.at(workload.tokens, width)
    factory: dict[str, Any] = {"device": device, "dtype": workload.dtype}
    sublayers: list[nn.Module] = []
    for _ in range(sizes.layers):
        sublayers += [_Attention(width, sizes.head_size, **factory), _FeedForward(width, sizes.ffn_size, **factory)]
    x = torch.randn(workload.tokens // sizes.sequence_length, sizes.sequence_length, width, **factory)
    if residual == "plain":
        return _training_step(nn.Sequential(*map(_Residual, sublayers)), x)

    body: list[Any] = [nnkit.MHCBlock(sublayer, width, streams=STREAMS, device=device) for sublayer in sublayers]
    if residual != "blocks":
        body = [nnkit.MHCStack(body, recompute="auto" if residual == "recompute" else None)]
    head = nnkit.MHCHead(width, streams=STREAMS, device=device)
    return _training_step(nn.Sequential(nnkit.MHCExpand(STREAMS), *body, head), x)
