"""The short causal convolution of the Engram paper."""

import torch
from torch import Tensor, nn

from nnkit.functional.engram.conv import TAPS
from nnkit.modules._layer import Layer
from nnkit.modules.engram_cache import EngramCache, advance_cache
from nnkit.modules.engram_gate import EngramGate
from nnkit.ops.engram.conv import engram_conv


class ShortConv(Layer):
    """x + w + SiLU(conv(RMSNorm(w))) on x [..., S, streams, hidden_size], where w is the gated value.

    The norm is per stream. `weight` [streams, hidden_size, taps] is depthwise, with the oldest tap first.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int,
        dilation: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.dilation, self.reach = dilation, (TAPS - 1) * dilation
        self.norm_weight = nn.Parameter(torch.empty(streams, hidden_size, device=device, dtype=dtype))
        self.weight = nn.Parameter(torch.empty(streams, hidden_size, TAPS, device=device, dtype=dtype))
        self.reset_parameters()

    def _initialise(self) -> None:
        nn.init.ones_(self.norm_weight)
        nn.init.zeros_(self.weight)

    def forward(
        self,
        x: Tensor,
        kv: Tensor,
        gate: EngramGate,
        mask: Tensor | None,
        document_ids: Tensor | None,
        cache: EngramCache | None,
    ) -> Tensor:
        history, last_document = cache or (None, None)
        out, history = engram_conv(
            *(x, kv, gate.weight_hidden, gate.weight_embed, self.norm_weight, self.weight),
            *(self.dilation, gate.clamp_value, gate.eps),
            mask=mask,
            document_ids=document_ids,
            history=history,
            last_document=last_document,
        )
        if cache is not None and history is not None:
            advance_cache(cache, history, document_ids)
        return out

    def extra_repr(self) -> str:
        return f"taps={TAPS}, dilation={self.dilation}"
