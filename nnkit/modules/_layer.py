"""The base of every module that holds tensors. It keeps them right through casts, loads and others' initialisation."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


def at_least_float32(dtype: torch.dtype | None) -> torch.dtype:
    """The dtype for a tensor that must not drop below float32, in a module built with `dtype`."""
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


class Layer(nn.Module):
    """A subclass gives its own tensors their first values in `_initialise`."""

    # Parameters and buffers that casts and loads never narrow.
    _float32_names: tuple[str, ...] = ()
    # Buffers that training never changes, and of which a mean is meaningless. See _wrappers.py.
    _constant_names: tuple[str, ...] = ()
    # Tensors that began on the meta device, and have been neither reset nor loaded since.
    _unfilled: tuple[str, ...] = ()

    def _initialise(self) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give the module's own tensors their first values."""
        self._initialise()
        self._unfilled = tuple(name for name, tensor in self._own_tensors().items() if tensor.is_meta)

    def _own_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in (self._parameters | self._buffers).items() if tensor is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [tensor for name in self._float32_names if (tensor := getattr(self, name)) is not None]
        kept += [tensor.grad for tensor in kept if tensor.is_leaf and tensor.grad is not None]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype == tensor.dtype:
                return converted
            # `Module.type` casts integers too.
            if not tensor.is_floating_point() and any(tensor is other for other in self._buffers.values()):
                return tensor.to(converted.device)
            if converted.dtype.itemsize < 4 and any(tensor is other for other in kept):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # With assign=True, torch would take the saved dtype.
        for key in (prefix + name for name in self._float32_names):
            if isinstance(saved := state_dict.get(key), Tensor) and saved.is_floating_point():
                state_dict[key] = saved.to(at_least_float32(saved.dtype))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._unfilled = tuple(name for name in self._unfilled if prefix + name not in state_dict)

    # transformers passes a module to a model's `_init_weights` unless this is True, and then sets it. That function
    # knows none of our layers, and takes a Projection for any linear layer. It marks the tensors that it has loaded.
    @property
    def _is_hf_initialized(self) -> bool:
        return not self._left_empty()

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        if not done or not (empty := self._left_empty()):
            return
        others = {name: tensor for name, tensor in self._own_tensors().items() if name not in empty}
        try:
            self._swap_in({name: torch.empty_like(tensor, device="meta") for name, tensor in others.items()})
            self.reset_parameters()
        finally:
            self._swap_in(others)
        self._unfilled = tuple(name for name, tensor in others.items() if tensor.is_meta)

    def _left_empty(self) -> list[str]:
        """The tensors that have memory, but no values yet."""
        tensors = {name: tensor for name, tensor in self._own_tensors().items() if name in self._unfilled}
        return [name for name, each in tensors.items() if not (each.is_meta or hasattr(each, "_is_hf_initialized"))]

    def _swap_in(self, tensors: dict[str, Any]) -> None:
        for name, tensor in tensors.items():
            (self._parameters if name in self._parameters else self._buffers)[name] = tensor


def mark_filled(model: nn.Module) -> None:
    """Say that a module which began on the meta device has had all its tensors written."""
    for module in model.modules():
        if isinstance(module, Layer):
            module._unfilled = ()
