"""Engram's table of rows."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit.functional._lookup import lookup
from nnkit.functional._values import checked_ids
from nnkit.modules._projection import INIT_STD


class EngramTable(nn.Module):
    """`weight` [num_rows, row_width]. With `on_host` it follows the model's dtype, but stays in CPU memory."""

    def __init__(
        self,
        num_rows: int,
        row_width: int,
        sparse: bool,
        on_host: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.num_rows, self.row_width, self.sparse, self.on_host = num_rows, row_width, sparse, on_host
        if on_host:
            wanted = torch.get_default_device() if device is None else torch.device(device)
            device = "meta" if wanted.type == "meta" else "cpu"
        self.weight = nn.Parameter(torch.empty(num_rows, row_width, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert_on_host(tensor: Tensor) -> Tensor:
            # An empty tensor shows what `fn` does, without sending it a table that the device cannot hold.
            target = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            if target.device.type in ("cpu", "meta"):
                return fn(tensor)
            if tensor.is_meta:
                return torch.empty_like(tensor, dtype=target.dtype, device="cpu")
            return tensor.to(target.dtype)

        return super()._apply(convert_on_host if self.on_host else fn, recurse)

    def forward(self, rows: Tensor) -> Tensor:
        """The rows' contents [..., row_width], on the device of their ids [...]."""
        ids = checked_ids("rows", rows.to(self.weight.device), self.num_rows)
        found = F.embedding(ids, self.weight, sparse=True) if self.sparse else lookup(self.weight, ids)
        return found.to(rows.device)

    def extra_repr(self) -> str:
        return f"{self.num_rows}, {self.row_width}, sparse={self.sparse}, on_host={self.on_host}"
