"""Gated activations."""

from torch import Tensor, nn

from nnkit import ops
from nnkit.functional.activation.silu_and_mul import check_limit


class SwiGLU(nn.Module):
    """SiLU(min(gate, limit))·clip(up, -limit, limit) [..., d], from x [..., 2d] = [gate, up]."""

    def __init__(self, limit: float | None = None) -> None:
        super().__init__()
        check_limit(limit)
        self.limit = limit

    def reset_parameters(self) -> None:
        """There are none. This lets one loop reset every module of a model."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.silu_and_mul(x, self.limit)

    def extra_repr(self) -> str:
        return f"limit={self.limit}"
