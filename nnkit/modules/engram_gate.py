"""The gate through which Engram's values enter the streams."""

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit import ops
from nnkit.modules._layer import Layer


class EngramGate(Layer):
    """Adds a value to each stream of x [..., streams, hidden_size], as far as the stream matches its key.

    `weight_hidden` and `weight_embed` are the RMSNorm weights of the streams and of the keys.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        streams: int = 4,
        clamp_value: float = 1e-6,
        eps: float = 1e-20,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.integer("hidden_size", hidden_size)
        check.integer("streams", streams)
        check.number("clamp_value", clamp_value, open_low=True)
        check.number("eps", eps)
        check.choice("dtype", dtype, (None, *check.FLOATS))
        self.hidden_size, self.streams, self.clamp_value, self.eps = hidden_size, streams, clamp_value, eps
        self.weight_hidden = nn.Parameter(torch.empty(streams, hidden_size, device=device, dtype=dtype))
        self.weight_embed = nn.Parameter(torch.empty(streams, hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def _initialise(self) -> None:
        nn.init.ones_(self.weight_hidden)
        nn.init.ones_(self.weight_embed)

    def forward(self, x: Tensor, kv: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """kv [..., (streams + 1)·hidden_size] holds the keys, then the value. False in `mask` [...] shuts the gate."""
        check.tensor("x", x, (..., self.streams, self.hidden_size), device=self.weight_hidden.device)
        return ops.engram_gate(x, kv, self.weight_hidden, self.weight_embed, self.clamp_value, self.eps, mask=mask)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, streams={self.streams}, clamp_value={self.clamp_value}, eps={self.eps}"
