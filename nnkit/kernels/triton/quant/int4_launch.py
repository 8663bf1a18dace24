"""The launch of the product that int4_gemm and int4_linear share."""

from typing import Any

import torch
from torch import Tensor

from nnkit.kernels.triton.quant.int4_product import _int4_product
from nnkit.kernels.triton.quant.int4_tiles import Int4Tile
from nnkit.kernels.triton.tiles import FUSING, cdiv, hardware, overlapped
from triton.tools.tensor_descriptor import TensorDescriptor


def new_arrivals(out: Tensor, tile: Int4Tile) -> Tensor | None:
    """Counters for a split product. A row for each token is more than the tiles need, and simple to clear."""
    if tile.splits == 1:
        return None
    return out.new_empty(out.numel() // out.shape[-1], cdiv(out.shape[-1], tile.channels), dtype=torch.int32)


def _operand(matrix: Any, tma: bool, *block: int) -> Any:
    if not tma:
        return matrix
    # A lone row's stride can be anything, and a descriptor would refuse it.
    width = matrix.shape[-1]
    return TensorDescriptor(matrix, [matrix.numel() // width, width], [width, 1], list(block))


def multiply(
    codes: Tensor,
    weight: Tensor,
    out: Tensor,
    epilogue: tuple[Tensor | None, ...],
    group: int,
    arrivals: Tensor | None,
    tile: Int4Tile,
) -> None:
    tokens, (outputs, size) = codes.shape[0], weight.shape
    programs = cdiv(tokens, tile.tokens) * cdiv(outputs, tile.channels) * tile.splits
    run, partials = min(group, 128, tile.depth) or tile.depth, None
    if tile.splits > 1:
        partials = out.new_empty(programs, tile.channels, tile.tokens, dtype=torch.float32 if group else torch.int32)
    if tile.persistent:
        programs = min(programs, tile.persistent * hardware(out.device).multiprocessors)
    _int4_product[(programs,)](
        _operand(codes, tile.tma, tile.tokens, run),
        _operand(weight, tile.tma, tile.channels, tile.depth // 2),
        _operand(out, tile.tma_store, tile.tokens // tile.pieces, tile.channels),
        _operand(epilogue[0], tile.tma_scales, 1, tile.channels),
        *epilogue[1:],
        partials,
        arrivals,
        tokens,
        outputs,
        size,
        group,
        CHANNELS=tile.channels,
        TOKENS=tile.tokens,
        DEPTH=tile.depth,
        RUN=run,
        STAGES=tile.stages,
        SPLITS=tile.splits,
        PIECES=tile.pieces,
        PERSISTENT=tile.persistent > 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **FUSING,
        **overlapped(out.device),
    )
