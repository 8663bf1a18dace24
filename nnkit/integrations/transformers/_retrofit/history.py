"""Engram's earlier tokens, as one more layer of transformers' cache, so that beams, crops and copies include them.

Its keys are the token ids and its values their documents, both int64 [batch, 1, positions, 1].
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from nnkit._torch import disable_compile
from nnkit.functional.engram.hash import DEAD


class History(DynamicLayer):
    pass


class StaticHistory(StaticLayer):
    """A ring, as a model whose layers all slide decodes past their length."""

    def update(self, ids: Tensor, documents: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        count, size = ids.shape[2], self.max_cache_len
        kept = min(count, size)
        slots = (self.cumulative_length + torch.arange(count - kept, count, device=ids.device)) % size
        self.cumulative_length.add_(count)
        self.keys.index_copy_(2, slots, ids[:, :, -kept:])
        self.values.index_copy_(2, slots, documents[:, :, -kept:])
        return self.keys, self.values


def _own_layer(cache: Any) -> Any:
    return cache.layers[-1] if cache.layers and isinstance(cache.layers[-1], History | StaticHistory) else None


def length(cache: Any) -> Tensor | int:
    """How many tokens `cache` holds. Raises unless their ids are there too."""
    if not isinstance(cache, Cache) or not hasattr(cache, "layers"):
        raise TypeError(f"cache: expected a DynamicCache or a StaticCache, got {type(cache).__name__}")
    if cache.offloading:
        raise ValueError("cache: expected one without offloading, which would move Engram's ids, got one with")
    own = _own_layer(cache)
    known, held = 0 if own is None else own.get_seq_length(), cache.get_seq_length()
    # A static cache counts on its device, so it is read only before its first call.
    if not isinstance(own, StaticHistory) and known != held:
        raise ValueError(
            f"cache: expected one that this model filled, as Engram needs the earlier ids, got {known} ids "
            f"for its {int(held)} tokens"
        )
    return known


def recall(cache: Any, count: int) -> tuple[Tensor, Tensor] | None:
    """The last ids and their documents, each [batch, count]. Before the start, the ids are DEAD."""
    own = _own_layer(cache)
    if own is None or not own.is_initialized or own.keys.shape[2] == 0:
        return None
    positions = own.get_seq_length() + torch.arange(-count, 0, device=own.keys.device)
    slots = positions % own.keys.shape[2]
    return own.keys[:, 0, slots, 0].where(positions >= 0, DEAD), own.values[:, 0, slots, 0]


def prepare(cache: Any, ids: Tensor, reach: int) -> None:
    """Call it before the model's layers run. `generate` allocates a static cache early if it compiles the prefill."""
    if cache is not None and _own_layer(cache) is None and cache.is_compileable and cache.is_initialized:
        _add_layer_outside_graph(cache, ids, reach)


def record(cache: Any, ids: Tensor, documents: Tensor, reach: int) -> None:
    """Call it after the model's layers have run: some caches grow theirs only then."""
    if _own_layer(cache) is None:
        _add_layer(cache, ids, reach)
    cache.layers[-1].update(ids[:, None, :, None], documents[:, None, :, None])


def _add_layer(cache: Any, ids: Tensor, reach: int) -> None:
    own: Any = History()
    if cache.is_compileable:
        own = StaticHistory(max(reach, *(layer.max_cache_len for layer in cache.layers)))
        own.lazy_initialization(ids[:, None, :, None], ids[:, None, :, None])
    # A mask is sized by the first layer of its kind, which must not be this one.
    own.is_sliding = cache.is_sliding[-1] if cache.layers else False
    cache.layers.append(own)


# Memory that a CUDA graph allocates would be overwritten by its next replay.
_add_layer_outside_graph = disable_compile(_add_layer)
