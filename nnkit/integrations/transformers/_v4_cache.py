"""Fills transformers' cache from a prompt, so that its own code can decode from there."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original

from nnkit.integrations.transformers._guards import note_packing
from nnkit.integrations.transformers._v4_tokens import Tokens

# transformers 5.17 compresses padding too, and keeps one count of entries for a whole batch.
SKIPS_PADDING = hasattr(original, "prepare_compression_groups")

_PADDED = (
    "cache: pass use_cache=True under torch.no_grad() to the call that fills it. This version of transformers "
    "continues a padded batch only from its own attention, and nnkit's has filled this one"
)


def store_entries(
    cache: Any, layer: int, name: str, part: Any, tokens: Tokens, entries: Tensor, values: Tensor, gates: Tensor
) -> None:
    """Keep the `entries` that the compressor `part` has made, and those of its rows that the next entry needs."""
    ratio, overlaps, length = part.compress_rate, values.shape[-1] > part.head_dim, values.shape[1]
    if SKIPS_PADDING:
        rows = torch.cat([values, gates], -1)
        groups, tail = original.prepare_compression_groups(rows, _counts(tokens.live), ratio, int(overlaps))
        # It has a row for the unfinished block too, which nothing reads until decoding has replaced it.
        entries = F.pad(entries, (0, 0, 0, groups.shape[1] - entries.shape[1]))
        counts = _counts(tokens.live if tokens.real is None else tokens.real)
        cache.update_compressed_states(entries, layer, counts, length, ratio, name, tail, groups)
        return
    if tokens.real is not None:
        cache.nnkit_faults[_PADDED] = ~tokens.real.all()
    own = cache.layers[layer]
    values, gates, _ = own.store_compression_weights(name, values, gates)
    if overlaps and length >= ratio:
        own.update_overlap_state(
            name, values[:, None, -ratio:], gates[:, None, -ratio:] + part.position_bias, part.head_dim
        )
    own.update_compressor_states(name, entries)


def _counts(real: Tensor) -> Tensor:
    return F.pad(real.cumsum(-1), (1, 0))


def store_keys(cache: Any, layer: int, tokens: Tokens, keys: Tensor) -> None:
    keys = tokens.in_place(keys).unsqueeze(1)
    cache.update(keys, keys, layer)
    if layer == 0:
        note_packing(cache, (tokens.positions + 1) * tokens.live)
