"""A step's first pass: it updates the momentum, and does most of the first round while it holds the direction.

That round sums the squares of the live rows, but which rows are live is known only once all their norms are. So the
pass takes the rows above `sure`, a guess from above at the mask's bound, and `finish_first_round` adds those that lie
between the two. If the guess was too low, it starts again. The read that this saves pays for the gradient's check.
"""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.partial_sums import sum_partials
from nnkit.kernels.triton.sinkhorn.scaled import listed_rows, whole_rows
from nnkit.kernels.triton.tiles import Tile, cdiv, row_tile, share_rows

# `finish_first_round` passes over this many rows at a time if none of them is left to add.
_RUN = 256


@jit_kernel(do_not_specialize=["rows", "steps"])
def _advance(
    grad_ptr: tl.tensor,
    grad_norm_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    finite_ptr: tl.tensor,
    sure_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    row_norm_ptr: tl.tensor,
    momentum_norm_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    rows: int,
    steps: int,
    beta: float,
    one_minus_beta: float,
    eps: float,
    NESTEROV: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    finite, sure, first = tl.load(finite_ptr), tl.load(sure_ptr), tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    row = tile_rows(tl.program_id(0), ROWS)
    grad_norm, source = load(grad_norm_ptr + row, row < rows), listed_rows(ids_ptr, row, rows)
    for _ in range(steps):
        # A tile's loads wait for these, so they are fetched one step ahead.
        ahead = row + tl.num_programs(0) * ROWS
        norm_ahead, source_ahead = load(grad_norm_ptr + ahead, ahead < rows), listed_rows(ids_ptr, ahead, rows)

        # A step that is skipped has no gradient and no decay.
        touched = tl.where(finite, grad_norm != 0, False)
        decay = tl.where(finite, beta if decay_ptr is None else load(decay_ptr + source, row < rows), 1.0)
        direction = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares, momentum_squares = direction, direction
        for start in range(0, WIDTH, COLUMNS):
            column = start + first
            at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
            buffer = buffer_ptr + source * WIDTH + column
            fresh = one_minus_beta * load(grad_ptr + at, touched & (column < WIDTH))
            direction = tl.fma(load(buffer, mask), decay, fresh)
            store(buffer, direction, mask)
            momentum_squares += direction * direction
            if NESTEROV:
                direction = tl.fma(direction, beta, fresh)
            tl.store(direction_ptr + at, direction, mask)
            squares += direction * direction
        norm = tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True))
        tl.store(row_norm_ptr + row, norm, row < rows)
        if momentum_norm_ptr is not None:
            tl.store(momentum_norm_ptr + row, tl.sqrt_rn(tl.sum(momentum_squares, 1, keep_dims=True)), row < rows)
        if WIDTH <= COLUMNS:
            unit = direction * tl.where(norm > sure, 1 / (norm + eps), 0.0)
            sums += unit * unit
        row, grad_norm, source = ahead, norm_ahead, source_ahead
    if WIDTH <= COLUMNS:
        partials = partials_ptr + tl.program_id(0).to(tl.int64) * WIDTH
        tl.store(partials + first, tl.sum(sums, 0, keep_dims=True), first < WIDTH)


@jit_kernel(do_not_specialize=["rows", "steps"])
def _first_round(
    direction_ptr: tl.tensor,
    row_norm_ptr: tl.tensor,
    least_ptr: tl.tensor,
    sure_ptr: tl.tensor,
    sure_sums_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    rows: int,
    steps: int,
    eps: float,
    BEGUN: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    least, most = tl.load(least_ptr), float("inf")
    total = tl.zeros((1, COLUMNS), tl.float32)
    if BEGUN:
        sure = tl.load(sure_ptr)
        most = tl.where(sure >= least, sure, most)
        total = load(sure_sums_ptr + column, tl.where((sure >= least) & (program == 0), column < WIDTH, False))
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        run = program + step * tl.num_programs(1)
        each = tile_rows(run, RUN)
        norms = load(row_norm_ptr + each, each < rows)
        scales = tl.where(norms > least, 1 / (norms + eps), 0.0)
        tl.store(row_scale_ptr + each, scales, tl.where(tl.program_id(0) == 0, each < rows, False))
        if tl.max(((norms > least) & (norms <= most)).to(tl.int32)) > 0:
            for tile in range(RUN // ROWS):
                row = tile_rows(run * (RUN // ROWS) + tile, ROWS)
                norm = load(row_norm_ptr + row, row < rows)
                late = (norm > least) & (norm <= most)
                unit = load(direction_ptr + row * WIDTH + column, late & (column < WIDTH))
                unit *= tl.where(late, 1 / (norm + eps), 0.0)
                sums += unit * unit
    total += tl.sum(sums, 0, keep_dims=True)
    tl.store(partials_ptr + program.to(tl.int64) * WIDTH + column, total, column < WIDTH)


def _tile(width: int) -> Tile:
    """Small tiles are fastest in several waves of programs, and large ones in a single wave."""
    tile = whole_rows(width, per_thread=8)
    return tile._replace(warps=min(tile.warps, 16), occupancy={4096: 2, 8192: 1}.get(tile.columns, 24))


def advance(
    direction: Tensor,
    grad: Tensor | None,
    grad_norm: Tensor,
    buffer: Tensor,
    finite: Tensor,
    sure: Tensor,
    beta: float,
    nesterov: bool,
    eps: float,
    ids: Tensor | None,
    row_decay: Tensor | None,
    row_norm: Tensor,
    momentum_norm: Tensor,
    sure_sums: Tensor,
) -> None:
    (rows, width), tile = direction.shape, _tile(direction.shape[1])
    programs, steps = share_rows(rows, tile, direction.device)
    # A row that is wider than a tile is no longer at hand when its norm is known.
    partials = sure_sums.new_empty(programs, width) if width <= tile.columns else None
    _advance[(programs,)](
        *(direction if grad is None else grad, grad_norm, buffer, ids, row_decay, finite, sure, direction, row_norm),
        *(None if ids is None else momentum_norm, partials, rows, steps, beta, 1 - beta, eps, nesterov, width),
        **tile.options(),
    )
    if partials is not None:
        sum_partials(partials, sure_sums)


def finish_first_round(
    direction: Tensor,
    row_norm: Tensor,
    least: Tensor,
    sure: Tensor,
    sure_sums: Tensor,
    eps: float,
    col_sumsq: Tensor,
    row_scale: Tensor,
) -> None:
    (rows, width), tile = direction.shape, row_tile(direction.shape[1], 256, 4096, occupancy=4)
    blocks = cdiv(width, tile.columns)
    programs, steps = share_rows(rows, tile._replace(rows=_RUN), direction.device, blocks)
    partials = col_sumsq.new_empty(programs, width)
    _first_round[(blocks, programs)](
        *(direction, row_norm, least, sure, sure_sums, row_scale, partials, rows, steps, eps),
        *(width <= _tile(width).columns, _RUN, width),
        **tile.options(),
    )
    sum_partials(partials, col_sumsq)
