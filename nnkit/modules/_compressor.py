"""Attention's compressor, which pools blocks of tokens into entries."""

from typing import Any

import torch
from torch import Tensor, nn

from nnkit._precision import at_least_float32
from nnkit.modules._layer import Layer
from nnkit.modules._norm import RMSNorm
from nnkit.modules._projection import Projection
from nnkit.ops.attention.pool import pool
from nnkit.ops.attention.rotate import rotate

# At this ratio an entry also pools the block before its own, and an indexer chooses among the entries.
INDEXED_RATIO = 4


class Compressor(Layer):
    _float32_names: tuple[str, ...] = ("position_bias",)

    def __init__(self, hidden_size: int, head_dim: int, ratio: int, eps: float, *placement: Any) -> None:
        super().__init__()
        self.head_dim, self.ratio, self.blocks = head_dim, ratio, 2 if ratio == INDEXED_RATIO else 1
        device, dtype = placement
        width = self.blocks * head_dim
        self.position_bias = nn.Parameter(torch.zeros(ratio, width, device=device, dtype=at_least_float32(dtype)))
        self.kv_proj = Projection(hidden_size, width, device, dtype)
        self.gate_proj = Projection(hidden_size, width, device, dtype)
        self.kv_norm = RMSNorm(head_dim, eps, device, dtype)

    def _initialise(self) -> None:
        self.position_bias.zero_()

    @property
    def pending_shape(self) -> tuple[int, int]:
        """Of the values and gates of earlier tokens that an entry may yet need."""
        return self.blocks * self.ratio - 1, 2 * self.blocks * self.head_dim

    def forward(self, x: Tensor, spans: Tensor, turns: Tensor, pending: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The entries [..., E, head_dim] of `spans`, rotated by `turns`; and `pending` with these tokens' rows."""
        values, gates = self.kv_proj(x), self.gate_proj(x)
        if pending is not None:
            spans = spans + pending.shape[-2]
            pending = torch.cat([pending.to(values.dtype), torch.cat([values, gates], -1)], -2)
            values, gates = pending.chunk(2, -1)
        return compress(self, values, gates, spans, turns), pending

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}, head_dim={self.head_dim}"


def compress(part: Any, values: Tensor, gates: Tensor, spans: Tensor, turns: Tensor) -> Tensor:
    """The entries that a compressor, ours or transformers', makes of its projections."""
    entries = part.kv_norm(pool(values, gates, part.position_bias, spans, values.shape[-1] // part.head_dim))
    return rotate(entries.unsqueeze(-2), turns).squeeze(-2)
