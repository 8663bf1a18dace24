"""Finds the weights that hold several matrices, each of which Muon treats on its own."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from nnkit.modules.activation import SwiGLU
from nnkit.modules.engram import Engram
from nnkit.optim._layers import layers_in, own_parameters, weights_of

_QUERY_OR_KEY = re.compile(r"(w|to_|c_|project_)?(q|k|query|key)(_b)?(_proj|_lin)?(_weight)?")
# Queries, keys and values in one weight. Only the last lies head by head, as in GPT-NeoX.
_ALL_THREE = ("qkv", "qkv_proj", "c_attn", "to_qkv", "wqkv", "in_proj_weight", "query_key_value")
_HEAD_SIZES = (
    *("qk_head_dim", "head_k_dim", "head_dim", "head_size", "attention_head_size"),
    *("dim_head", "d_head", "key_value_proj_dim"),
)
_HEAD_COUNTS = ("num_heads", "n_head", "n_heads", "heads", "nhead", "num_attention_heads")
_KEY_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")

_Split = int | list[int]


def rows_to_split(layers: Iterable[nn.Module]) -> dict[Tensor, _Split]:
    """`split_rows` for each such weight of these layers or their children."""
    found: dict[Tensor, _Split] = {}
    for layer in layers:
        held = {name: [param] for name, param in own_parameters(layer)}
        for name, child in layer.named_children():
            # transformers' Conv1D is a linear layer whose outputs lie in columns.
            if type(layers_in(child)[0]).__name__ != "Conv1D":
                held[name] = [*weights_of(child)]
        held = {name.lower(): own for name, own in held.items() if own and own[0].ndim > 1}
        shapes = {name: tuple(own[0].shape) for name, own in held.items()}
        for name, split in (*_parts(layer, shapes), *_heads(layer, shapes)):
            rows = shapes[name][-2]
            if isinstance(split, list) or (1 < split < rows and rows % split == 0):
                found |= dict.fromkeys(held[name], split)
    return found


def _parts(layer: nn.Module, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, _Split]]:
    """Gate and up, and the like."""
    children = {name.lower(): layers_in(child)[0] for name, child in layer.named_children()}
    following = dict(zip(children, list(children.values())[1:], strict=False))
    for name, (*batch, rows, columns) in shapes.items():
        # A network of two weights is gated if the second takes half of what the first gives.
        is_gated = (*batch, columns, rows / 2) in shapes.values() and (len(shapes) == 2 or name == "gate_up_proj")
        is_gated |= name == "gate_up_proj" and name in children
        is_gated |= isinstance(layer, nn.Sequential) and isinstance(following.get(name), SwiGLU)
        # transformers marks the experts whose gate and up alternate.
        if is_gated and getattr(layer, "is_concatenated", True):
            yield name, rows // 2
        elif name == "wkv" and isinstance(layer, Engram):
            yield name, layer.hidden_size
        # DeepSeek-V4's grouped output projection.
        elif name == "o_a_proj" and name in children:
            yield name, rows // (_count(children[name], ("n_groups",)) or 1)


def _heads(layer: nn.Module, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, _Split]]:
    size, heads, key_heads = (_count(layer, names) for names in (_HEAD_SIZES, _HEAD_COUNTS, _KEY_HEAD_COUNTS))
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    # Keys may have fewer heads than the queries.
    separate = {name: rows for name, (rows, _) in matrices.items() if _QUERY_OR_KEY.fullmatch(name)}
    for name, (rows, columns) in matrices.items():
        if name in separate:
            yield name, size or (heads and max(separate.values()) // heads)
        elif name in ("kv_b_proj", "wkv_b"):
            # Latent attention holds each head's key, then its value.
            key, value = _count(layer, ("qk_nope_head_dim",)), _count(layer, ("v_head_dim",))
            yield name, key if key == value else key + value
        elif name in _ALL_THREE and (own := size or (heads and rows // (heads + 2 * (key_heads or heads)))) > 1:
            values = key_heads * own or (rows - (heads * own or columns)) // 2
            ends_in_values = name != _ALL_THREE[-1] and 0 < 2 * values < rows and values % own == rows % own == 0
            yield name, [own] * ((rows - values) // own) + [values] if ends_in_values else own


def _count(layer: Any, names: tuple[str, ...]) -> int:
    """The first of these attributes that is an int, or 0."""
    return next((value for name in names if type(value := getattr(layer, name, None)) is int), 0)
