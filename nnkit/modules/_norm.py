"""The RMSNorm inside attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit._precision import at_least_float32
from nnkit.modules._layer import Layer


class RMSNorm(Layer):
    """Its weight stays float32, since bfloat16 would round away small steps from 1."""

    _float32_names = ("weight",)

    def __init__(self, width: int, eps: float, device: torch.device | str | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(width, device=device, dtype=at_least_float32(dtype)))
        self.reset_parameters()

    def _initialise(self) -> None:
        self.weight.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        wide = at_least_float32(x.dtype)
        return F.rms_norm(x.to(wide), self.weight.shape, self.weight.to(wide), self.eps).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
