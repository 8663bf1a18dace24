"""engram_conv's next history: RMSNorm(w) of the last positions, with 0 for those of an earlier document."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, own_tile
from nnkit.kernels.triton.engram.conv_chains import STATS
from nnkit.kernels.triton.engram.conv_links import document_age
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import cdiv, row_tile


@jit_kernel(do_not_specialize=["rows", "length"])
def _conv_history(
    history_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    documents_ptr: tl.tensor,
    last_document_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    length: int,
    REACH: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = own_tile(WIDTH, ROWS, COLUMNS)
    sequence, slot, stream = row // (REACH * STREAMS), row // STREAMS % REACH, row % STREAMS
    live, last = row < rows, tl.zeros_like(row) + length - 1
    age = document_age(documents_ptr, last_document_ptr, sequence, last, length, live & (last >= 0), REACH)
    kept = live & (REACH - 1 - slot <= age)

    position = slot + length - REACH
    token = sequence * length + position
    scale = load(stats_ptr + (token * STREAMS + stream) * STATS, kept & (position >= 0))
    # A masked token's scale is 0, and its value may be NaN.
    value = load(kv_ptr + (token * (STREAMS + 1) + STREAMS) * WIDTH + column, (scale != 0) & (column < WIDTH))
    new = scale * value * load(norm_weight_ptr + stream * WIDTH + column, live & (column < WIDTH))
    old = load(history_ptr + (row + (last + 1) * STREAMS) * WIDTH + column, kept & (position < 0) & (column < WIDTH))
    tl.store(out_ptr + row * WIDTH + column, tl.where(position >= 0, new, old), live & (column < WIDTH))


def conv_history(
    history: Tensor, kv: Tensor, norm_weight: Tensor, stats: Tensor, documents: tuple[Tensor | None, ...], out: Tensor
) -> None:
    streams, width = norm_weight.shape
    rows, tile = history.numel() // width, row_tile(width, 4096, 4096, 8)
    _conv_history[(cdiv(rows, tile.rows) * cdiv(width, tile.columns),)](
        *(history, kv, norm_weight, stats, *documents, out),
        *(rows, kv.shape[-2], history.shape[-2], streams, width),
        **tile.options(),
    )
