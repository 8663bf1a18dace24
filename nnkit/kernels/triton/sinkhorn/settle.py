"""Multiplies listed rows of the momentum by the decay that they are owed."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, own_tile, store
from nnkit.kernels.triton.launch import cdiv, row_tile
from nnkit.kernels.triton.sinkhorn.scaled import listed_rows


@triton.jit(do_not_specialize=["rows"])
def _settle(
    buffer_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = own_tile(WIDTH, ROWS, COLUMNS)
    source, mask = listed_rows(ids_ptr, row, rows), (row < rows) & (column < WIDTH)
    buffer = buffer_ptr + source * WIDTH + column
    store(buffer, load(buffer, mask) * load(decay_ptr + source, row < rows), mask)


def settle_rows(buffer: Tensor, ids: Tensor, row_decay: Tensor) -> None:
    rows, width, tile = len(ids), buffer.shape[1], row_tile(buffer.shape[1], 2048, 2048)
    grid = (cdiv(rows, tile.rows) * cdiv(width, tile.columns),)
    _settle[grid](buffer, ids, row_decay, rows, width, **tile.options())
