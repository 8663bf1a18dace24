"""Packed weights times the tokens' int8 codes.

It is computed transposed, as [channels, tokens]: only the tensor cores' left operand can come from registers, where
the weights are unpacked. Few tokens then also fill a narrow instruction.
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, load, loop_bound, narrow
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.product_tiles import element_type, own_turns, pieces_of, tile_at
from nnkit.kernels.triton.quant.int4_codes import unpack


@triton.jit
def _load(
    source: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile of a matrix [rows, WIDTH], by pointer or by descriptor, with zeros outside it."""
    if isinstance(source, tl.tensor):
        row, column = first + tl.arange(0, ROWS)[:, None], start + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(source + row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH), other=0)
    else:
        tile = source.load([first, start])
    return tile


@triton.jit
def _store(
    out: tl.tensor, total: tl.tensor, channel: tl.tensor, token: tl.tensor, tokens: tl.tensor, OUTPUTS: tl.constexpr
) -> None:
    if total.dtype == tl.float32:
        total = narrow(total, element_type(out.dtype))
    if isinstance(out, tl.tensor):
        row, column = token + tl.arange(0, total.shape[1])[:, None], channel + tl.arange(0, total.shape[0])[None, :]
        tl.store(out + row.to(tl.int64) * OUTPUTS + column, tl.trans(total), (row < tokens) & (column < OUTPUTS))
    else:
        out.store([token, channel], tl.trans(total))


@triton.jit
def _gather_splits(
    total: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    tile: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """Whether this program is the last of its tile to finish, and if so the sum over all, in a fixed order."""
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    within = tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    partials_ptr += tile.to(tl.int64) * (SPLITS * SIZE)
    tl.store(partials_ptr + split * SIZE + within, total)
    # One thread counts the arrival, after every thread has stored.
    tl.debug_barrier()
    last = tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel") == SPLITS - 1
    total, wanted = tl.zeros_like(total), within < tl.where(last, SIZE, 0)
    for other in tl.range(SPLITS, loop_unroll_factor=4):
        total += tl.load(partials_ptr + other * SIZE + within, wanted, other=0, cache_modifier=".cg")
    return last, total


@jit_kernel(do_not_specialize=["tokens"])
def _int4_product(
    codes: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    token_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    PIECES: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """GROUP is 0 for one scale a channel, or none. A step of DEPTH elements has one dot for each RUN of them."""
    PADDED: tl.constexpr = (BYTES + 15) // 16 * 32
    BLOCKS: tl.constexpr = (OUTPUTS + CHANNELS - 1) // CHANNELS
    STEPS: tl.constexpr = (PADDED + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    await_inputs()
    token_tiles = tl.cdiv(tokens, TOKENS)
    for turn in tl.range(loop_bound(own_turns(token_tiles * BLOCKS)) if PERSISTENT else 1, flatten=PERSISTENT):
        work = tl.program_id(0) + turn * tl.num_programs(0)
        tile, split = work // SPLITS, work % SPLITS
        token_tile, block = tile_at(tile, token_tiles, BLOCKS, 16)
        token, channel = token_tile * TOKENS, block * CHANNELS
        channels = channel + tl.arange(0, CHANNELS)
        total = tl.zeros((CHANNELS, TOKENS), tl.float32 if GROUP else tl.int32)
        for step in tl.range(STEPS, num_stages=STAGES):
            start = (split * STEPS + step) * (DEPTH // 2)
            stored = _load(weights, channel, OUTPUTS, start, BYTES, CHANNELS, DEPTH // 2)
            # Cut after unpacking, the bytes would be taken out of their registers one by one.
            runs = pieces_of(stored, DEPTH // RUN)
            for run in tl.static_range(DEPTH // RUN):
                k, left = 2 * start + run * RUN, unpack(runs[run])
                right = tl.trans(_load(codes, token, tokens, k, PADDED, TOKENS, RUN))
                if GROUP:
                    row = _load(scales, k // GROUP, PADDED // GROUP, channel, OUTPUTS, 1, CHANNELS)
                    scale = tl.reshape(row, CHANNELS)
                    total += tl.dot(left, right, out_dtype=tl.int32).to(tl.float32) * scale[:, None]
                else:
                    total = tl.dot(left, right, total, out_dtype=tl.int32)
        # Weights are 16 times their values. So are the codes of a product without scales.
        total = total * 0.0625 if GROUP else total >> (8 if scales is None else 4)
        last = True
        if SPLITS > 1:
            last, total = _gather_splits(total, partials_ptr, arrivals_ptr, tile, split, SPLITS)
        if last:
            pieces = pieces_of(total, PIECES)
            for i in tl.static_range(PIECES):
                first, piece = token + i * (TOKENS // PIECES), pieces[i]
                if scales is not None:
                    piece = _scaled(piece, scales, token_scales_ptr, bias_ptr, channels, first, tokens, OUTPUTS)
                _store(out, piece, channel, first, tokens, OUTPUTS)


@triton.jit
def _scaled(
    total: tl.tensor,
    scales: tl.tensor,
    token_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    channels: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """The layer's result in float32. A sum that is already float has its groups' scales in it."""
    if total.dtype == tl.int32:
        total = total.to(tl.float32) * load(scales + channels, channels < OUTPUTS)[:, None]
    row = token + tl.arange(0, total.shape[1])
    token_scales = load(token_scales_ptr + row, row < tokens)[None, :]
    if bias_ptr is None:
        total *= token_scales
    else:
        # Left to the compiler, fusing could differ from one tile shape to another.
        total = tl.fma(total, token_scales, load(bias_ptr + channels, channels < OUTPUTS)[:, None])
    return total
