"""dequantize: codes times their group's scale."""

import torch
from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.activation.tiling import own_offsets, run_length, streaming_tile, tile_grid
from nnkit.kernels.triton.device import store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.quant.formats import from_e2m1, from_e4m3, from_e8m0
from nnkit.kernels.triton.quant.groups import own_scales

# By the data's dtype: a tile's columns at most, its values, and warps.
_TILES = {torch.float8_e4m3fn: (1024, 4096, 4), torch.uint8: (1024, 2048, 4)}


@jit_kernel(do_not_specialize=["rows"])
def _dequantize(
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PER_BYTE: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = WIDTH // PER_BYTE
    source, present = own_offsets(rows, BYTES, BYTES, ROWS, COLUMNS // PER_BYTE, RUN // PER_BYTE)
    places, live = own_scales(rows, WIDTH // GROUP, ROWS, COLUMNS // GROUP, BY_COLUMN)
    codes, scales = tl.load(data_ptr + source, present), tl.load(scales_ptr + places, live)
    values = from_e2m1(codes) if PER_BYTE == 2 else from_e4m3(codes)
    if scales_ptr.dtype.element_ty == tl.uint8:
        scales = from_e8m0(scales)
    groups = tl.reshape(values, (ROWS, COLUMNS // GROUP, GROUP)) * scales[:, :, None]
    target, mask = own_offsets(rows, WIDTH, WIDTH, ROWS, COLUMNS, RUN)
    store(out_ptr + target, tl.reshape(groups, (ROWS, COLUMNS)), mask)


def dequantize_forward(data: Tensor, scales: Tensor, by_column: bool, dtype: torch.dtype, out: Tensor) -> None:
    width = out.shape[-1]
    rows, tile = out.numel() // width, streaming_tile(width, *_TILES[data.dtype])
    group_size = width // scales.shape[0 if by_column else -1]
    _dequantize[tile_grid(rows, width, tile)](
        *(data.view(torch.uint8), scales, out, rows, width, group_size, width // data.shape[-1]),
        *(by_column, run_length(data, out)),
        **tile.options(),
    )
