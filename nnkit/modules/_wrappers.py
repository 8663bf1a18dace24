"""Notices when torch wraps a model, and keeps its layers right across ranks and inside AveragedModel.

No wrapper asks the modules inside it anything, but each begins by adding the model as its child.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from nnkit._shards import is_distributed
from nnkit._torch import FSDP_CHILD, process_groups
from nnkit.modules._balanced import Balanced
from nnkit.modules._indexer import Indexer
from nnkit.modules._layer import Layer

# A host table crosses to the other ranks by way of the device, this many bytes at a time.
_PIECE = 2**26

_wrapper_of: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
# A dict, because the ranks must list them in the same order.
_replicating: weakref.WeakKeyDictionary[DistributedDataParallel, None] = weakref.WeakKeyDictionary()


def replicating_wrappers() -> list[DistributedDataParallel]:
    """Every DistributedDataParallel that has several ranks, oldest first."""
    alive = _replicating if _replicating and torch.distributed.is_initialized() else ()
    return [wrapper for wrapper in alive if wrapper.process_group.size() > 1]


def data_parallel_groups(layer: nn.Module) -> tuple[Any, ...]:
    """The process groups of the DistributedDataParallel or FullyShardedDataParallel around a layer, if there is one."""
    wrapper = _wrapper_of[layer]() if layer in _wrapper_of and torch.distributed.is_initialized() else None
    return process_groups(wrapper)


def note_wrapper(wrapper: nn.Module, model: nn.Module) -> None:
    # Of every module, as `patch` may yet make a router of one.
    _wrapper_of.update(dict.fromkeys(model.modules(), weakref.ref(wrapper)))


def _constants(model: nn.Module) -> dict[str, Tensor]:
    """The constant buffers, by their names in `model.named_buffers()`."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, layer in model.named_modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if isinstance(layer, Layer | Balanced) and name in layer._constant_names
    }


def _share_constants(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    """Send rank 0's once, as bytes. The wrapper would send them before every pass or never, and gloo takes no FP8."""
    for path, buffer in _constants(model).items():
        if path not in wrapper.parameters_to_ignore and not is_distributed(buffer) and not buffer.is_meta:
            whole = buffer.contiguous()
            for piece in whole.view(-1).view(torch.uint8).split(_PIECE):
                sent = piece.to(next(model.parameters()).device)
                torch.distributed.broadcast(sent, group=wrapper.process_group, group_src=0)
                piece.copy_(sent)
            buffer.copy_(whole)
        wrapper.parameters_to_ignore.add(path)


def _update_average(averaged: AveragedModel, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`update_parameters`, which copies the constants. It would round them through float32."""
    for target, source in zip(_constants(averaged.module).values(), _constants(model).values(), strict=True):
        target.copy_(source)
    # It averages what `buffers()` lists.
    for each in (averaged.module, model):
        constants = set(_constants(each).values())
        vars(each)["buffers"] = [buffer for buffer in each.buffers() if buffer not in constants].copy
    try:
        return type(averaged).update_parameters(averaged, model, *args, **kwargs)
    finally:
        for each in (averaged.module, model):
            vars(each).pop("buffers", None)


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or name not in ("module", FSDP_CHILD):
        return
    if name == FSDP_CHILD:
        note_wrapper(parent, child)
    elif isinstance(parent, DistributedDataParallel):
        note_wrapper(parent, child)
        _replicating[parent] = None
        _share_constants(parent, child)
        # Each rank logs its own. With a buffer to send, a rank could not evaluate alone.
        indexers = [path for path, each in child.named_modules() if isinstance(each, Indexer)]
        parent.parameters_to_ignore.update(f"{path}.loss" for path in indexers)
    elif isinstance(parent, AveragedModel) and _constants(child):
        vars(parent)["update_parameters"] = functools.partial(_update_average, parent)


register_module_module_registration_hook(_on_wrapping)
