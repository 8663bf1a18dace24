"""Builds an Engram from the tensors of a DeepSeek-V4.1 checkpoint."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit.functional.engram.lookup import SCALE_GROUP, dequantize
from nnkit.modules.engram import Engram

# Dequantising goes piece by piece, so that its float32 scratch is not table-sized.
_PIECE = 2**24


@torch.no_grad()
def load_engram(
    tensors: Mapping[str, Tensor],
    layer: int,
    *,
    max_ngram: int = 4,
    fp8: bool | None = None,
    sparse: bool = False,
    storage: str = "device",
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Engram:
    """A new `Engram` with copies of `tensors["layers.<layer>.engram.*"]`. Their shapes give its sizes.

    The names are `embed.weight`, `wkv.weight`, `q_weight` and `k_weight`. An FP8 weight has a `.scale` beside
    it: one power of two for 32 values of a table's row, and one for 32 × 32 of `wkv`.

    An FP8 table stays FP8, and frozen, unless `fp8=False` dequantises it for training. `wkv` always becomes `dtype`.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors: expected a mapping from names to tensors, got {type(tensors).__name__}")
    check.integer("layer", layer, low=0)
    check.integer("max_ngram", max_ngram, low=2)
    check.choice("fp8", fp8, (None, False, True))
    prefix = f"layers.{layer}.engram."

    query = _take(tensors, prefix + "q_weight", ("streams", "hidden_size"), check.FLOATS)
    key = _take(tensors, prefix + "k_weight", query.shape, check.FLOATS)
    streams, hidden_size = query.shape
    table, table_scales = _take_weight(tensors, prefix + "embed", ("num_rows", "row_width"), 1)
    wkv, wkv_scales = _take_weight(tensors, prefix + "wkv", ((streams + 1) * hidden_size, "inputs"), SCALE_GROUP)
    num_rows, row_width = table.shape
    heads, rest = divmod(wkv.shape[1], (max_ngram - 1) * row_width)
    if rest:
        expected = f"a multiple of (max_ngram - 1)·row_width = {(max_ngram - 1) * row_width} inputs"
        raise ValueError(f"{prefix}wkv.weight: expected {expected}, got {wkv.shape[1]}")
    if fp8 and table_scales is None:
        raise TypeError(f"{prefix}embed.weight: expected {check.FP8} with fp8=True, got {table.dtype}")

    engram = Engram(
        hidden_size,
        num_rows,
        max_ngram=max_ngram,
        heads=heads,
        row_width=row_width,
        streams=streams,
        sparse=sparse,
        storage=storage,
        fp8=table_scales is not None and fp8 is not False,
        device="meta",
        dtype=dtype,
    ).to_empty(device=torch.get_default_device() if device is None else device)
    if engram.embed.scale is not None and table_scales is not None:
        engram.embed.weight.copy_(table)
        engram.embed.scale.copy_(table_scales)
    else:
        _copy_dequantized(engram.embed.weight, table, table_scales)
    _copy_dequantized(
        engram.wkv.weight, wkv, None if wkv_scales is None else wkv_scales.repeat_interleave(SCALE_GROUP, 0)
    )
    engram.gate.weight_hidden.copy_(query)
    engram.gate.weight_embed.copy_(key)
    return engram


def _take(tensors: Mapping[str, Tensor], name: str, shape: tuple[int | str, ...], dtypes: tuple) -> Tensor:
    if name not in tensors:
        present = sorted(each for each in tensors if "engram" in each)
        found = f"only {', '.join(present[:12])}" if present else "no name with 'engram' in it"
        raise ValueError(f"tensors: expected {name}, got {found}")
    tensor = tensors[name]
    check.tensor(name, tensor, shape, dtypes=dtypes)
    return tensor


def _take_weight(
    tensors: Mapping[str, Tensor], name: str, shape: tuple[int | str, ...], block_rows: int
) -> tuple[Tensor, Tensor | None]:
    """A weight and, if it is FP8, its scales as E8M0 bytes."""
    # Codes that were cast to another dtype without their scales would load as nonsense.
    dtypes = (check.FP8,) if f"{name}.scale" in tensors else (check.FP8, *check.FLOATS)
    weight = _take(tensors, f"{name}.weight", shape, dtypes)
    if weight.dtype != check.FP8:
        return weight, None
    blocks = (-(-weight.shape[0] // block_rows), -(-weight.shape[1] // SCALE_GROUP))
    scales = _take(tensors, f"{name}.scale", blocks, (torch.float8_e8m0fnu, torch.uint8))
    return weight, scales.view(torch.uint8)


def _copy_dequantized(target: Tensor, weight: Tensor, scales: Tensor | None) -> None:
    if scales is None:
        target.copy_(weight)
        return
    rows = max(_PIECE // weight.shape[1], 1)
    for start in range(0, len(weight), rows):
        piece = slice(start, min(start + rows, len(weight)))
        target[piece] = dequantize(weight[piece].to(target.device), scales[piece].to(target.device))
