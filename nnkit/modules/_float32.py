"""A base class for modules with tensors that must not drop below float32."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


def at_least_float32(dtype: torch.dtype | None) -> torch.dtype:
    """The dtype for such a tensor in a module built with `dtype`."""
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


class KeepsFloat32(nn.Module):
    """Casts such as `.to(torch.bfloat16)` skip the parameters and buffers named in `_float32_names`."""

    _float32_names: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [tensor for name in self._float32_names if (tensor := getattr(self, name)) is not None]
        kept += [tensor.grad for tensor in kept if tensor.is_leaf and tensor.grad is not None]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.dtype != tensor.dtype and converted.dtype.itemsize < 4
            if narrowed and any(tensor is other for other in kept):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)
