"""Writes the tokens of an INT4 product as int8 codes, in the order in which the weights unpack.

Hopper has no 4-bit tensor cores. 16 packed bytes unpack to a run of 32 int8, the even elements and then the odd ones,
which leaves each in the register lane of its byte. Rows of codes have the same order, and zeros up to a whole run.
"""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, await_inputs, load, own_tile, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import cdiv, power_of_two, row_tile
from triton.language import target_info


@triton.jit
def unpack(packed: tl.tensor) -> tl.tensor:
    """uint8 [R, C] to int8 [R, 2C] that are 16 times the values: a nibble at the top of a byte needs no sign fill."""
    if not INTERPRETED and target_info.is_cuda():
        shifted: tl.constexpr = "shl.b32 $0, $1, 4; and.b32 $0, $0, 0xF0F0F0F0;"
        even = tl.inline_asm_elementwise(shifted, "=r,r", [packed], tl.int8, True, 4)
        odd = tl.inline_asm_elementwise("and.b32 $0, $1, 0xF0F0F0F0;", "=r,r", [packed], tl.int8, True, 4)
    else:
        even, odd = (packed << 4).to(tl.int8, bitcast=True), (packed & 0xF0).to(tl.int8, bitcast=True)
    return _in_runs(tl.join(even, odd), packed.shape[0], 2 * packed.shape[1])


@triton.jit
def _in_runs(values: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(values, (ROWS, COLUMNS // 32, 16, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), (ROWS, COLUMNS))


@triton.jit
def _clear(arrivals_ptr: tl.tensor, row: tl.tensor, live: tl.tensor, BLOCKS: tl.constexpr) -> None:
    """Zero a split product's counters here, which saves a launch."""
    if arrivals_ptr is not None:
        for start in range(0, BLOCKS, 256):
            block = start + tl.arange(0, 256)[None, :]
            tl.store(arrivals_ptr + row * BLOCKS + block, 0, live & (block < BLOCKS))


@jit_kernel(do_not_specialize=["tokens"])
def _int4_unpack(
    packed_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    tokens: int,
    BYTES: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = (BYTES + 15) // 16 * 32
    await_inputs()
    row, byte = own_tile(BYTES, ROWS, COLUMNS)
    packed = tl.load(packed_ptr + row * BYTES + byte, (row < tokens) & (byte < BYTES), other=0)
    column = own_tile(2 * BYTES, ROWS, 2 * COLUMNS)[1]
    tl.store(codes_ptr + row * PADDED + column, unpack(packed), (row < tokens) & (column < PADDED))
    if tl.program_id(0) % ((BYTES + COLUMNS - 1) // COLUMNS) == 0:
        _clear(arrivals_ptr, row, row < tokens, BLOCKS)


@jit_kernel(do_not_specialize=["tokens"])
def _int4_quantize(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    token_scales_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    tokens: int,
    top: float,
    least_amax: float,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = (WIDTH + 31) // 32 * 32
    await_inputs()
    row, within = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    live = row < tokens
    # As integers, magnitudes keep their order and NaN is the largest. A float maximum would drop it.
    largest = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in tl.range(0, WIDTH, COLUMNS, loop_unroll_factor=4):
        x = load(x_ptr + row * WIDTH + start + within, live & (start + within < WIDTH))
        largest = tl.maximum(largest, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    bits = tl.max(largest, 1, keep_dims=True)
    finite = bits < 0x7F800000
    amax = tl.maximum(tl.where(finite, bits, 0).to(tl.float32, bitcast=True), least_amax)
    tops = tl.full((ROWS, 1), top, tl.float32)
    tl.store(token_scales_ptr + row, tl.where(finite, tl.div_rn(amax, tops), float("nan")), live)
    inverse = tl.where(finite, tl.div_rn(tops, amax), 1.0)
    for start in tl.range(0, WIDTH, COLUMNS, loop_unroll_factor=4):
        x = load(x_ptr + row * WIDTH + start + within, live & (start + within < WIDTH))
        # Adding 1.5 · 2²³ rounds to the nearest even integer, and leaves it in the low byte.
        codes = (x * inverse + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        inside = live & (start + within < PADDED)
        tl.store(codes_ptr + row * PADDED + start + within, _in_runs(codes, ROWS, COLUMNS), inside)
    _clear(arrivals_ptr, row, live, BLOCKS)


def _settings(arrivals: Tensor | None) -> dict[str, Any]:
    return {"BLOCKS": 0 if arrivals is None else arrivals.shape[1]}


def unpacked_codes(packed: Tensor, arrivals: Tensor | None) -> Tensor:
    """Codes [T, padded K] of packed rows, at 16 times their values. It zeroes `arrivals` [T, blocks]."""
    size = packed.shape[-1]
    tokens, tile = packed.numel() // size, row_tile(size, 2048, 2048)
    codes = packed.new_empty(tokens, cdiv(size, 16) * 32, dtype=torch.int8)
    _int4_unpack[(cdiv(tokens, tile.rows) * cdiv(size, tile.columns),)](
        packed, codes, arrivals, tokens, size, **_settings(arrivals), **tile.options()
    )
    return codes


def quantized_codes(x: Tensor, top: int, least_amax: float, arrivals: Tensor | None) -> tuple[Tensor, Tensor]:
    """Codes [T, padded K] from −top to top, and the tokens' scales. It zeroes `arrivals` [T, blocks]."""
    width = x.shape[-1]
    tokens, padded = x.numel() // width, cdiv(width, 32) * 32
    # One program has a whole token, and with few tokens its latency is all that counts.
    elements = min(max(power_of_two(padded), 2048), 8192)
    tile = row_tile(padded, elements, elements, warps=elements // 512)
    codes, token_scales = x.new_empty(tokens, padded, dtype=torch.int8), x.new_empty(tokens, dtype=torch.float32)
    # A fused multiply-add would break near ties otherwise than the definition does.
    options = _settings(arrivals) | tile.options() | {"enable_fp_fusion": False}
    _int4_quantize[(cdiv(tokens, tile.rows),)](
        x, codes, token_scales, arrivals, tokens, float(top), least_amax, width, **options
    )
    return codes, token_scales
