"""The base of every module that holds tensors. It keeps them right through casts, loads and others' initialisation."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from nnkit._precision import at_least_float32
from nnkit._torch import is_called_from, tensor_slots, version


class Layer(nn.Module):
    """A subclass gives its own tensors their first values in `_initialise`."""

    # Parameters and buffers that casts and loads never narrow.
    _float32_names: tuple[str, ...] = ()
    # Buffers that training never changes, and of which a mean is meaningless. See _wrappers.py.
    _constant_names: tuple[str, ...] = ()
    # The tensors that `to_empty` made, by name and version. One that has been written since has another version.
    _emptied: tuple[tuple[str, int | None], ...] = ()
    _to_fill: Sequence[str] = ()

    def _initialise(self) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give the module's own tensors their first values."""
        self._initialise()
        self._emptied = ()

    def _own_tensors(self) -> dict[str, Tensor]:
        parameters, buffers = tensor_slots(self)
        return {name: tensor for name, tensor in (parameters | buffers).items() if tensor is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [tensor for name in self._float32_names if (tensor := getattr(self, name)) is not None]
        kept += [tensor.grad for tensor in kept if tensor.is_leaf and tensor.grad is not None]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype == tensor.dtype:
                return converted
            # `Module.type` casts integers too.
            if not tensor.is_floating_point() and any(tensor is other for other in self.buffers(recurse=False)):
                return tensor.to(converted.device)
            if converted.dtype.itemsize < 4 and any(tensor is other for other in kept):
                return tensor.to(converted.device, torch.float32)
            return converted

        empty = self._still_empty() + [name for name, tensor in self._own_tensors().items() if tensor.is_meta]
        super()._apply(convert, recurse)
        self._emptied = tuple(entry for entry in self._versions() if entry[0] in empty)
        return self

    def _versions(self) -> list[tuple[str, int | None]]:
        tensors = self._own_tensors().items()
        return [(name, version(tensor)) for name, tensor in tensors if not (tensor.is_meta or tensor.is_inference())]

    def _still_empty(self) -> list[str]:
        return [name for name, count in self._versions() if (name, count) in self._emptied]

    def __getstate__(self) -> dict[str, Any]:
        # A copy's tensors count their versions afresh.
        return super().__getstate__() | {"_emptied": ()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # With assign=True torch would take the saved dtype, and without it would cast rounded integers back.
        for name, own in self._own_tensors().items():
            if not isinstance(saved := state_dict.get(key := prefix + name), Tensor) or not saved.is_floating_point():
                continue
            if name in self._float32_names:
                state_dict[key] = saved.to(at_least_float32(saved.dtype))
            elif not own.is_floating_point():
                if not saved.is_meta and not (saved.abs() < 2 / torch.finfo(saved.dtype).eps).all():
                    arguments[-1].append(f"{key}: expected {own.dtype}, got integers that {saved.dtype} has rounded")
                    return
                state_dict[key] = saved.to(own.dtype)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._emptied = tuple(entry for entry in self._emptied if prefix + entry[0] not in state_dict)

    # transformers passes a module to a model's `_init_weights` unless this is True, and then sets it. That function
    # knows none of our layers, and takes a Projection for any linear layer.
    @property
    def _is_hf_initialized(self) -> bool:
        # Noted now, as what `_init_weights` writes would make them look filled.
        self._to_fill = self._left_empty()
        return not self._to_fill

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        empty, self._to_fill = self._to_fill or self._left_empty(), []
        if not done or not empty:
            return
        others = {name: tensor for name, tensor in self._own_tensors().items() if name not in empty}
        try:
            self._swap_in({name: torch.empty_like(tensor, device="meta") for name, tensor in others.items()})
            Layer.reset_parameters(self)
        finally:
            self._swap_in(others)

    def _left_empty(self) -> list[str]:
        """The tensors that have memory, but no values yet."""
        if not is_called_from("_initialize_missing_keys"):
            return self._still_empty()
        # This is the end of `from_pretrained`, which has marked the tensors that it loaded.
        tensors = self._own_tensors().items()
        return [name for name, tensor in tensors if not (tensor.is_meta or hasattr(tensor, "_is_hf_initialized"))]

    def _swap_in(self, tensors: dict[str, Any]) -> None:
        parameters, buffers = tensor_slots(self)
        for name, tensor in tensors.items():
            (parameters if name in parameters else buffers)[name] = tensor
