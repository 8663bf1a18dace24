"""quantize and silu_and_mul_quant: one pass from the input to codes and scales."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.activation.swiglu import load_swiglu
from nnkit.kernels.triton.activation.tiling import own_offsets, run_length, streaming_tile, tile_grid
from nnkit.kernels.triton.device import INTERPRETED, load
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.quant.formats import to_e2m1, to_e4m3
from nnkit.kernels.triton.quant.groups import own_scales

# By format, and whether SwiGLU comes first: a tile's columns at most, its values, warps, and a thread's neighbours.
# With more than 8 of those, Triton passes MXFP4's codes through shared memory.
_TILES = {
    ("fp8", True): (2048, 2048, 8, 8),
    ("fp8", False): (1024, 4096, 4, 16),
    ("mxfp8", True): (2048, 2048, 8, 8),
    ("mxfp8", False): (1024, 4096, 4, 16),
    ("mxfp4", True): (1024, 1024, 4, 8),
    ("mxfp4", False): (1024, 4096, 4, 8),
}


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _amax(groups: tl.tensor) -> tl.tensor:
    """The largest size along the last of three dimensions, at least 1e-10. `tl.max` would drop a NaN."""
    if INTERPRETED:
        # It runs a custom reduction value by value. As integers, sizes keep their order and NaN comes last.
        largest = tl.max(tl.abs(groups).to(tl.int32, bitcast=True), 2).to(tl.float32, bitcast=True)
    else:
        largest = tl.reduce(tl.abs(groups), 2, _larger)
    return _larger(largest, 1e-10)


@jit_kernel(do_not_specialize=["rows"])
def _quantize(
    x_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: int,
    limit: float | None,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    FORMAT: tl.constexpr,
    GATED: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    source, mask = own_offsets(rows, WIDTH, (1 + GATED) * WIDTH, ROWS, COLUMNS, RUN)
    values = load_swiglu(x_ptr + source, mask, limit, WIDTH) if GATED else load(x_ptr + source, mask)
    groups = tl.reshape(values, (ROWS, COLUMNS // GROUP, GROUP))
    amax = _amax(groups)
    finite = amax < float("inf")
    PER_BYTE: tl.constexpr = 2 if FORMAT == "mxfp4" else 1
    if FORMAT == "fp8":
        scales = tl.where(finite, amax * (1 / 448), float("nan"))
        codes = to_e4m3(groups * tl.div_rn(1.0, scales)[:, :, None])
    else:
        # Any mantissa bit carries into the exponent, which rounds up to a power of two.
        exponent = ((amax * (1 / 6 if FORMAT == "mxfp4" else 1 / 448)).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        factor = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        if FORMAT == "mxfp4":
            codes = tl.where(finite[:, :, None], to_e2m1(groups, factor[:, :, None]), 0)
        else:
            codes = to_e4m3(groups * tl.where(finite, factor, float("nan"))[:, :, None])
        scales = tl.where(finite, exponent, 255).to(tl.uint8)

    BYTES: tl.constexpr = WIDTH // PER_BYTE
    target, stored = own_offsets(rows, BYTES, BYTES, ROWS, COLUMNS // PER_BYTE, RUN // PER_BYTE)
    tl.store(data_ptr + target, tl.reshape(codes, (ROWS, COLUMNS // PER_BYTE)), stored)
    places, live = own_scales(rows, WIDTH // GROUP, ROWS, COLUMNS // GROUP, BY_COLUMN)
    tl.store(scales_ptr + places, scales, live)


def quantize_forward(
    x: Tensor,
    group_size: int,
    fmt: str,
    gated: bool,
    limit: float | None,
    by_column: bool,
    data: Tensor,
    scales: Tensor,
) -> None:
    width, (*sizes, run) = x.shape[-1] // (1 + gated), _TILES[fmt, gated]
    rows, tile = x.numel() // x.shape[-1], streaming_tile(width, *sizes)
    run = run if x.itemsize == 2 else run_length(x, data)
    _quantize[tile_grid(rows, width, tile)](
        x, data.view(torch.uint8), scales, rows, limit, width, group_size, fmt, gated, by_column, run, **tile.options()
    )
