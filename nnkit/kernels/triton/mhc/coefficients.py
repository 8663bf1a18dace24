"""From the projection's partial sums to pre, post and comb. A head has only pre.

`stats` [T, mixes + 1] keeps what backward needs: the normalised projection, then rstd.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, sigmoid, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.project import project
from nnkit.kernels.triton.mhc.sinkhorn import balance, matrix_cells, matrix_tile
from nnkit.kernels.triton.mhc.streams import sum_splits
from nnkit.kernels.triton.tiles import cdiv, power_of_two


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """values[:, index] for an index [1, k]."""
    return tl.gather(values, tl.broadcast_to(tl.where(wanted, index, 0), (values.shape[0], index.shape[1])), 1)


@jit_kernel(
    do_not_specialize=["tokens"], do_not_specialize_on_alignment=["base_ptr", "pre_ptr", "post_ptr", "comb_ptr"]
)
def _coefficients(
    partials_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    base_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    post_ptr: tl.tensor,
    comb_ptr: tl.tensor,
    tokens: int,
    eps: float,
    norm_eps: float,
    ITERS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, slot = tile_rows(tl.program_id(0), ROWS), tl.arange(0, SLOTS)[None, :]
    live = token < tokens
    part = tl.where(slot < STREAMS, 0, tl.where(slot < 2 * STREAMS, 1, 2))
    scale, base = load(scale_ptr + part, slot < MIXES), load(base_ptr + slot, slot < MIXES)
    sums = sum_splits(partials_ptr, token, slot, live & (slot <= MIXES), SPLITS, MIXES + 1)
    squares = tl.sum(tl.where(slot == MIXES, sums, 0.0), 1, keep_dims=True)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(squares / (STREAMS * WIDTH) + norm_eps))
    mix = sums * rstd
    logits = scale * mix + base
    gates = sigmoid(logits)

    tl.store(stats_ptr + token * (MIXES + 1) + slot, tl.where(slot == MIXES, rstd, mix), live & (slot <= MIXES))
    tl.store(pre_ptr + token * STREAMS + slot, gates + eps, live & (part == 0))
    if post_ptr is not None:
        tl.store(post_ptr + token * STREAMS + slot - STREAMS, 2 * gates, live & (part == 1))
        cell, real = matrix_cells(STREAMS, COLUMNS)
        comb = balance(_pick(logits, 2 * STREAMS + cell, real), real, eps, ITERS, COLUMNS)
        tl.store(comb_ptr + token * (STREAMS * STREAMS) + cell, comb, live & real)


def finish_coefficients(
    partials: Tensor, width: int, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float, *outputs: Any
) -> None:
    """`outputs` are pre, post, comb and stats. A head has None for the two in the middle."""
    (tokens, splits, _), (pre, post, comb, stats), mixes = partials.shape, outputs, base.shape[0]
    streams = pre.shape[-1]
    tile = matrix_tile(streams)
    _coefficients[(cdiv(tokens, tile.rows),)](
        *(partials, scale, base, stats, pre, post, comb, tokens, eps, norm_eps),
        *(iters, streams, width, mixes, splits, power_of_two(mixes + 1)),
        **tile.options(),
    )


def coefficients_forward(x: Tensor, fn: Tensor, *rest: Any) -> None:
    finish_coefficients(project(x, fn), x.shape[-1], *rest)
