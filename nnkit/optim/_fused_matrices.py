"""Finds the weights that hold several matrices, each of which Muon treats on its own."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from nnkit.modules.activation import SwiGLU
from nnkit.modules.engram import Engram

_QUERY_OR_KEY = ("q_proj", "k_proj", "q_b_proj", "wq", "wk", "wq_b", "query", "key", "to_q", "to_k", "c_q", "c_k")
# Queries, keys and values in one weight. Only the last lies head by head, as in GPT-NeoX.
_ALL_THREE = ("qkv", "qkv_proj", "c_attn", "to_qkv", "wqkv", "in_proj_weight", "query_key_value")
_HEAD_SIZES = ("qk_head_dim", "head_dim", "head_size", "attention_head_size", "dim_head", "d_head")
_HEAD_COUNTS = ("num_heads", "n_head", "n_heads", "heads", "nhead", "num_attention_heads")

_Split = int | list[int]


def rows_to_split(model: nn.Module) -> dict[Tensor, _Split]:
    """`split_rows` for each such weight."""
    found = (each for module in model.modules() for each in _own_splits(module))
    return {
        weight: split
        for weight, split in found
        if isinstance(split, list) or (1 < split < weight.shape[-2] and weight.shape[-2] % split == 0)
    }


def _own_splits(module: nn.Module) -> Iterator[tuple[Tensor, _Split]]:
    weights: dict[str, Tensor] = {name: p for name, p in module.named_parameters(recurse=False) if p.ndim > 1}
    weights |= {name: child.weight for name, child in module.named_children() if isinstance(child, nn.Linear)}

    gate_up, down = weights.get("gate_up_proj"), weights.get("down_proj")
    # transformers marks the experts whose gate and up lie in columns, or alternate.
    in_halves = getattr(module, "is_concatenated", True) and not getattr(module, "is_transposed", False)
    if gate_up is not None and down is not None and in_halves and gate_up.shape[-2] == 2 * down.shape[-1]:
        yield gate_up, down.shape[-1]
    for layer, following in itertools.pairwise(module.children()):
        if isinstance(layer, nn.Linear) and isinstance(following, SwiGLU) and isinstance(module, nn.Sequential):
            yield layer.weight, layer.out_features // 2
    if isinstance(module, Engram) and "wkv" in weights:
        yield weights["wkv"], module.hidden_size
    # DeepSeek-V4's grouped output projection.
    if "o_a_proj" in weights and (groups := _count(module.o_a_proj, ("n_groups",))):
        yield weights["o_a_proj"], len(weights["o_a_proj"]) // groups

    size, heads = _count(module, _HEAD_SIZES), _count(module, _HEAD_COUNTS)
    for name, weight in weights.items():
        rows, columns = weight.shape[-2:]
        if name in _QUERY_OR_KEY:
            # Keys may have fewer heads than the queries, which come first.
            size = size or (heads and rows // heads)
            yield weight, size
        elif name in _ALL_THREE and (own := size or (heads and columns // heads)):
            is_in_thirds = rows == 3 * columns and columns % own == 0 and name != _ALL_THREE[-1] and own > 1
            yield weight, [own] * (2 * columns // own) + [columns] if is_in_thirds else own


def _count(module: Any, names: tuple[str, ...]) -> int:
    """The first of these attributes that is an int, or 0."""
    return next((value for name in names if type(value := getattr(module, name, None)) is int), 0)
