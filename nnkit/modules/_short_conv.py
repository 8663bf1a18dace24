"""The short causal convolution of the Engram paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit.functional._precision import rstd
from nnkit.modules.engram_cache import EngramCache, look_back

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

    def forward(self, w: Tensor, document_ids: Tensor | None, cache: EngramCache | None) -> Tensor:
        normed = (w * rstd(w, _NORM_EPS).unsqueeze(-1) * self.norm_weight).flatten(-2)
        earlier = look_back(normed, list(range(self.reach, -1, -self.dilation)), 0, document_ids, cache)
        taps = self.weight.flatten(0, 1).unbind(-1)
        # Not conv1d, which cannot stop at a document's border.
        total = earlier[0] * taps[0]
        for values, tap in zip(earlier[1:], taps[1:], strict=True):
            total = total + values * tap
        return F.silu(total).reshape(w.shape)

    def extra_repr(self) -> str:
        return f"taps={_TAPS}, dilation={self.dilation}"
