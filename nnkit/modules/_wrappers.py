"""Notices when torch wraps a model, and keeps its layers right inside DistributedDataParallel and AveragedModel.

Neither wrapper asks the modules inside it anything, but each begins by adding the model as its child `module`.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from nnkit.modules._layer import Layer
from nnkit.modules._shards import is_distributed

# A host table crosses to the other ranks by way of the device, this many bytes at a time.
_PIECE = 2**26

_wrapper_of: weakref.WeakKeyDictionary[Layer, weakref.ref[DistributedDataParallel]] = weakref.WeakKeyDictionary()


def data_parallel_group(layer: Layer) -> Any:
    """The process group of the DistributedDataParallel around a layer, or None."""
    wrapper = _wrapper_of[layer]() if layer in _wrapper_of and torch.distributed.is_initialized() else None
    return getattr(wrapper, "process_group", None)


def note_wrapper(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    _wrapper_of.update((layer, weakref.ref(wrapper)) for layer in model.modules() if isinstance(layer, Layer))


def _constants(model: nn.Module) -> Iterator[tuple[str, Layer, str, Tensor]]:
    """Each constant buffer's path, layer, name and value."""
    for path, layer in model.named_modules():
        for name in layer._constant_names if isinstance(layer, Layer) else ():
            if (buffer := layer._buffers.get(name)) is not None:
                yield f"{path}.{name}".removeprefix("."), layer, name, buffer


def _share_constants(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    """Send rank 0's once, as bytes. The wrapper would send them before every pass or never, and gloo takes no FP8."""
    for path, _, _, buffer in _constants(model):
        if path not in wrapper.parameters_to_ignore and not is_distributed(buffer) and not buffer.is_meta:
            whole = buffer.contiguous()
            for piece in whole.view(-1).view(torch.uint8).split(_PIECE):
                sent = piece.to(next(model.parameters()).device)
                torch.distributed.broadcast(sent, group=wrapper.process_group, group_src=0)
                piece.copy_(sent)
            buffer.copy_(whole)
        wrapper.parameters_to_ignore.add(path)


def _update_average(averaged: AveragedModel, model: nn.Module) -> None:
    """`update_parameters`, which copies the constants. It would round them through float32."""
    ours, theirs = list(_constants(averaged.module)), list(_constants(model))
    try:
        for _, layer, name, _ in ours + theirs:
            layer._buffers[name] = None
        type(averaged).update_parameters(averaged, model)
    finally:
        for _, layer, name, buffer in ours + theirs:
            layer._buffers[name] = buffer
    for (*_, target), (*_, source) in zip(ours, theirs, strict=True):
        target.copy_(source)


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name != "module" or child is None:
        return
    if isinstance(parent, DistributedDataParallel):
        note_wrapper(parent, child)
        _share_constants(parent, child)
    elif isinstance(parent, AveragedModel) and any(_constants(child)):
        vars(parent)["update_parameters"] = functools.partial(_update_average, parent)


register_module_module_registration_hook(_on_wrapping)
