"""The linear layers inside Engram, the shared expert and attention."""

import torch
from torch import Tensor, nn

from nnkit._shards import laid_out_like, normal_
from nnkit.modules._layer import Layer

INIT_STD = 0.02


class Projection(Layer, nn.Linear):
    """A linear layer without bias. It starts normal, but for its last `zero_outputs` rows.

    It owns that rule so that resetting a model's modules gives the same start in any order.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        *,
        zero_outputs: int = 0,
    ) -> None:
        # nn.Linear's constructor calls reset_parameters.
        self.zero_outputs = zero_outputs
        super().__init__(in_features, out_features, bias=False, device=device, dtype=dtype)

    def _initialise(self) -> None:
        normal_(self.weight, INIT_STD)
        if self.zero_outputs:
            # A slice of a sharded weight would be a copy.
            rows = torch.arange(self.out_features, device=self.weight.device).unsqueeze(1)
            zeroed = (rows >= self.out_features - self.zero_outputs).expand(self.weight.shape)
            self.weight.masked_fill_(laid_out_like(zeroed, self.weight), 0)


class GroupedProjection(Layer):
    """A linear layer for each group of x [..., groups·in_features].

    It is no `nn.Linear`, which adapters and quantisers would take for one matrix.
    """

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.n_groups = groups
        self.weight = nn.Parameter(torch.empty(groups * out_features, in_features, device=device, dtype=dtype))
        self.reset_parameters()

    def _initialise(self) -> None:
        normal_(self.weight, INIT_STD)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.weight.shape
        by_group = x.reshape(-1, self.n_groups, columns).transpose(0, 1)
        products = torch.bmm(by_group, self.weight.view(self.n_groups, -1, columns).mT)
        return products.transpose(0, 1).reshape(*x.shape[:-1], rows)

    def extra_repr(self) -> str:
        return f"groups={self.n_groups}, weight={list(self.weight.shape)}"
