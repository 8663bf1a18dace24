"""From the projection's partial sums to pre, post and comb. A head has only pre.

`stats` [T, mixes + 1] keeps what backward needs: the normalised projection, then rstd.
The same launch can mix the streams by pre, in programs that do not wait for the Sinkhorn rounds.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, sigmoid, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.gates import pre_gate
from nnkit.kernels.triton.mhc.project import project
from nnkit.kernels.triton.mhc.sinkhorn import balance, matrix_cells, matrix_tile
from nnkit.kernels.triton.mhc.streams import load_each, sum_splits, weighted_sum
from nnkit.kernels.triton.tiles import cdiv, power_of_two, row_tile


@triton.jit
def _pick(values: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """values[:, index] for an index [1, k]."""
    return tl.gather(values, tl.broadcast_to(tl.where(wanted, index, 0), (values.shape[0], index.shape[1])), 1)


@triton.jit
def _column(values: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_wanted, values, 0.0), 1, keep_dims=True)


@triton.jit
def _mix(
    x_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    gates: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """mhc_pre_apply_mix of whole tokens, by the first columns of `gates`."""
    pre = ()
    for i in tl.static_range(STREAMS):
        gate = _column(gates, tl.arange(0, gates.shape[1])[None, :] == i)
        # From a tensor [1, 1], Triton 3.6 would spread a layout that gives every thread the whole row.
        pre += (tl.sum(gate) if gates.shape[0] == 1 else gate,)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        x = load_each(x_ptr + token * (STREAMS * WIDTH) + column, column < WIDTH, STREAMS, WIDTH)
        store(mixed_ptr + token * WIDTH + column, weighted_sum(pre, x), live & (column < WIDTH))


@jit_kernel(
    do_not_specialize=["tokens", "kept_tokens"],
    do_not_specialize_on_alignment=["base_ptr", "pre_ptr", "post_ptr", "comb_ptr"],
)
def _coefficients(
    partials_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    base_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    post_ptr: tl.tensor,
    comb_ptr: tl.tensor,
    x_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    tokens: int,
    kept_tokens: int,
    eps: float,
    norm_eps: float,
    ITERS: tl.constexpr,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
    MIX_ROWS: tl.constexpr,
    MIX_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if mixed_ptr is not None:
        # The programs after those for the coefficients mix, by a pre that they work out for themselves.
        tile = tl.program_id(0) - tl.cdiv(tokens, ROWS)
        if tile >= 0:
            row, lane = tile_rows(tile, MIX_ROWS), tl.arange(0, 16)[None, :]
            # Rows past the end repeat the last, so that loads need no mask.
            own, wanted = tl.minimum(row, tokens - 1), tl.broadcast_to(lane <= STREAMS, (MIX_ROWS, 16))
            totals = sum_splits(partials_ptr, own, tl.where(lane < STREAMS, lane, MIXES), wanted, SPLITS, MIXES + 1)
            affine = (tl.load(scale_ptr), load(base_ptr + lane, lane < STREAMS))
            gates = pre_gate(totals, _column(totals, lane == STREAMS), *affine, eps, norm_eps, STREAMS * WIDTH)
            _mix(x_ptr, mixed_ptr, own, row < tokens, gates, STREAMS, WIDTH, MIX_COLUMNS)
            return

    token, slot = tile_rows(tl.program_id(0), ROWS), tl.arange(0, SLOTS)[None, :]
    live, kept = token < tokens, token < kept_tokens
    part = tl.where(slot < STREAMS, 0, tl.where(slot < 2 * STREAMS, 1, 2))
    scale, base = load(scale_ptr + part, slot < MIXES), load(base_ptr + slot, slot < MIXES)
    sums = sum_splits(partials_ptr, token, slot, live & (slot <= MIXES), SPLITS, MIXES + 1)
    squares = _column(sums, slot == MIXES)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(squares / (STREAMS * WIDTH) + norm_eps))
    mix = sums * rstd
    logits = scale * mix + base
    pre = pre_gate(sums, squares, scale, base, eps, norm_eps, STREAMS * WIDTH)

    tl.store(stats_ptr + token * (MIXES + 1) + slot, tl.where(slot == MIXES, rstd, mix), kept & (slot <= MIXES))
    tl.store(pre_ptr + token * STREAMS + slot, pre, kept & (part == 0))
    if post_ptr is not None:
        tl.store(post_ptr + token * STREAMS + slot - STREAMS, 2 * sigmoid(logits), live & (part == 1))
        cell, real = matrix_cells(STREAMS, COLUMNS)
        comb = balance(_pick(logits, 2 * STREAMS + cell, real), real, eps, ITERS, COLUMNS)
        tl.store(comb_ptr + token * (STREAMS * STREAMS) + cell, comb, live & real)


def finish_coefficients(
    partials: Tensor, x: Tensor, scale: Tensor, base: Tensor, *rest: Any, mixing: tuple[Tensor, int] | None = None
) -> None:
    """A head has None for post and comb, and inference for pre and stats.

    `mixing` is where x mixed by pre goes, and for how many tokens. With 0 it is the same kernel, so nothing compiles.
    """
    iters, eps, norm_eps, pre, post, comb, stats = rest
    (tokens, splits, _), (streams, width), mixes = partials.shape, x.shape[-2:], base.shape[0]
    tile, mix_tile = matrix_tile(streams), row_tile(width, 1024, 1024)
    mixed, unmixed = mixing or (None, 0)
    # Masked rather than switched off, so that training and inference share a kernel.
    kept, kept_tokens = ((partials, partials), 0) if stats is None else ((stats, pre), tokens)
    _coefficients[(cdiv(tokens, tile.rows) + cdiv(unmixed, mix_tile.rows),)](
        *(partials, scale, base, *kept, post, comb, x if mixing else None, mixed, tokens, kept_tokens, eps, norm_eps),
        *(iters, streams, width, mixes, splits, power_of_two(mixes + 1), mix_tile.rows, mix_tile.columns),
        **tile.options(),
    )


def coefficients_forward(x: Tensor, fn: Tensor, *rest: Any) -> None:
    finish_coefficients(project(x, fn), x, *rest)
