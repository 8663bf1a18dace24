"""HybridOptimizer's parameter group, whose learning rate a CUDA graph can follow."""

from typing import Any

import torch
from torch import Tensor


class Group(dict[str, Any]):
    """A graph would keep the number that it was captured with. So it reads a tensor, which each assignment fills."""

    _on_device: Tensor | None = None

    def rate(self, lr: float | Tensor) -> float | Tensor:
        """lr·lr_factor."""
        device = next((param.device for param in self["params"] if param.device.type == "cuda"), None)
        if device is None or (isinstance(lr, Tensor) and not lr.is_cpu):
            return lr * self["lr_factor"]
        if not torch.cuda.is_current_stream_capturing():
            if self._on_device is None or self._on_device.device != device:
                self._on_device = torch.empty((), dtype=torch.float64, device=device)
            self._fill(lr)
        elif self._on_device is None or isinstance(lr, Tensor):
            raise ValueError("step: expected one before a CUDA graph is captured, and an lr that is no CPU tensor")
        assert self._on_device is not None
        return self._on_device

    def _fill(self, lr: float | Tensor) -> None:
        if self._on_device is not None:
            self._on_device.fill_(lr * self["lr_factor"])

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key in ("lr", "lr_factor"):
            self._fill(self["lr"])

    def update(self, *others: Any, **settings: Any) -> None:
        for key, value in dict(*others, **settings).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
