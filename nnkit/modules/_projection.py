"""The linear layer inside Engram and the shared expert."""

import torch
from torch import nn

INIT_STD = 0.02


class Projection(nn.Linear):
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

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)
        if self.zero_outputs:
            self.weight[-self.zero_outputs :] = 0
