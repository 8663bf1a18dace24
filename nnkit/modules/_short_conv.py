"""The short causal convolution of the Engram paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit.functional._precision import compute_dtype, rstd
from nnkit.functional._sequence import look_back
from nnkit.functional.gate import gated_values
from nnkit.modules.engram_cache import EngramCache, advance_cache
from nnkit.modules.engram_gate import EngramGate

_TAPS = 4
_NORM_EPS = 1e-5


class ShortConv(nn.Module):
    """SiLU(conv(RMSNorm(w))) on w [..., S, streams, hidden_size], in w's dtype.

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
        self.dilation, self.reach = dilation, (_TAPS - 1) * dilation
        self.norm_weight = nn.Parameter(torch.empty(streams, hidden_size, device=device, dtype=dtype))
        self.weight = nn.Parameter(torch.empty(streams, hidden_size, _TAPS, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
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
        wide = x.to(compute_dtype(x, kv))
        w = gated_values(wide, kv, gate.weight_hidden, gate.weight_embed, gate.clamp_value, gate.eps, mask)
        normed = (w * rstd(w, _NORM_EPS).unsqueeze(-1) * self.norm_weight).flatten(-2)
        distances = list(range(self.reach, -1, -self.dilation))
        earlier, history = look_back(normed, distances, 0, document_ids, *(cache or (None, None)))
        if cache is not None:
            advance_cache(cache, history, document_ids)
        taps = self.weight.flatten(0, 1).unbind(-1)
        # Not conv1d, which cannot stop at a document's border.
        total = earlier[0] * taps[0]
        for values, tap in zip(earlier[1:], taps[1:], strict=True):
            total = total + values * tap
        update = w + F.silu(total).reshape(w.shape)
        if mask is not None:
            update = update.where(mask[..., None, None], 0.0)
        return (wide + update).to(x.dtype)

    def extra_repr(self) -> str:
        return f"taps={_TAPS}, dilation={self.dilation}"
