"""engram_gate, forward: x'ᵢ = xᵢ + gateᵢ·v, with each of x, the keys and v read once.

A program takes one stream. It keeps the product of the two weights in registers and walks over the
tokens. A row wider than a tile takes two launches: REDUCE writes partial sums and APPLY reads them.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, sigmoid, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, power_of_two, row_tile, share_rows

WHOLE, REDUCE, APPLY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def row_totals(
    terms: tl.tuple, partials_ptr: tl.tensor, row: tl.tensor, live: tl.tensor, BLOCKS: tl.constexpr, PHASE: tl.constexpr
) -> tl.tuple:
    """Each term's sums [ROWS, 1] over whole rows. In REDUCE they cover this tile only, and are stored."""
    totals = ()
    for i in tl.static_range(len(terms)):
        if PHASE == APPLY:
            total = tl.zeros(row.shape, tl.float32)
            for block in range(BLOCKS):
                total += load(partials_ptr + (row * len(terms) + i) * BLOCKS + block, live)
        else:
            total = tl.sum(terms[i], 1, keep_dims=True)
        if PHASE == REDUCE:
            tl.store(partials_ptr + (row * len(terms) + i) * BLOCKS + tl.program_id(0) % BLOCKS, total, live)
        totals += (total,)
    return totals


@jit_kernel(do_not_specialize=["tokens", "steps"])
def _gate(
    x_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    weight_hidden_ptr: tl.tensor,
    weight_embed_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: int,
    steps: int,
    clamp_value: float,
    eps: float,
    PHASE: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    stream, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight_at = stream * WIDTH + column
    weight = load(weight_hidden_ptr + weight_at, column < WIDTH) * load(weight_embed_ptr + weight_at, column < WIDTH)

    for step in range(steps):
        token = tile_rows(step * tl.num_programs(1) + tl.program_id(1), ROWS)
        live = token < tokens
        mask, row = live & (column < WIDTH), token * STREAMS + stream
        kv = kv_ptr + token * ((STREAMS + 1) * WIDTH) + column
        x = load(x_ptr + row * WIDTH + column, mask)
        key = load(kv + stream * WIDTH, mask)
        value = load(kv + STREAMS * WIDTH, mask)
        if mask_ptr is not None:
            unmasked = tl.load(mask_ptr + token, live, other=0) != 0
        dot, x_squares, key_squares = row_totals(
            (x * weight * key, x * x, key * key), partials_ptr, row, live, BLOCKS, PHASE
        )
        if PHASE != REDUCE:
            # Correctly rounded steps: an error of one float32 ulp in the gate already flips output bits.
            rstd_x = tl.div_rn(1.0, tl.sqrt_rn(x_squares * (1 / WIDTH) + eps))
            rstd_key = tl.div_rn(1.0, tl.sqrt_rn(key_squares * (1 / WIDTH) + eps))
            z = dot * rstd_x * rstd_key * WIDTH**-0.5
            root = tl.sqrt_rn(tl.maximum(tl.abs(z), clamp_value))
            # The last `z` is 0 or NaN.
            gate = sigmoid(tl.where(z > 0, root, tl.where(z < 0, -root, z)))
            if mask_ptr is not None:
                # A gate of 0 alone would let a NaN through.
                gate, value = tl.where(unmasked, gate, 0.0), tl.where(unmasked, value, 0.0)
            store(out_ptr + row * WIDTH + column, tl.fma(gate, value, x), mask)
            if stats_ptr is not None:
                stats = (dot, gate, rstd_x, rstd_key)
                for i in tl.static_range(4):
                    stat = stats[i]
                    if mask_ptr is not None:
                        stat = tl.where(unmasked, stat, 0.0)
                    # Triton 3.9's interpreter makes integers of `live & (block == 0)`, and refuses them as a mask.
                    tl.store(stats_ptr + row * 4 + i, stat, tl.where(block == 0, live, False))


def phases(x: Tensor, tile: Tile, terms: int) -> tuple[tuple[int, ...], Tensor | None]:
    """The launches that rows of x need, and the buffer for their partial sums."""
    blocks = cdiv(x.shape[-1], tile.columns)
    if blocks == 1:
        return (WHOLE.value,), None
    return (REDUCE.value, APPLY.value), x.new_empty(*x.shape[:-1], terms, blocks, dtype=torch.float32)


def _tile(x: Tensor) -> Tile:
    columns = min(max(power_of_two(x.shape[-1]), 2048), 8192)
    # A few tokens a program: short programs even out across the GPU, and the weights are cheap to reload.
    return row_tile(x.shape[-1], columns, columns, columns // 1024, occupancy=64)


def gate_forward(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    clamp_value: float,
    eps: float,
    mask: Tensor | None,
    save: bool,
    out: Tensor,
    stats: Tensor,
) -> None:
    (streams, width), tokens, tile = x.shape[-2:], x.shape[:-2].numel(), _tile(x)
    siblings = streams * cdiv(width, tile.columns)
    programs, steps = share_rows(tokens, tile, x.device, siblings)
    launches, partials = phases(x, tile, terms=3)
    for phase in launches:
        _gate[(siblings, programs)](
            *(x, kv, weight_hidden, weight_embed, mask, out, stats if save else None, partials),
            *(tokens, steps, clamp_value, eps, phase, streams, width),
            **tile.options(),
        )
