"""sinkhorn_step in one read: a program finishes each row in registers and adds it to its own column sums."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.partial_sums import launch_over_sums, own_sums
from nnkit.kernels.triton.sinkhorn.scaled import (
    column_scales,
    listed_rows,
    row_norms,
    row_scaled,
    scaled_tile,
    whole_rows,
)
from nnkit.kernels.triton.tiles import share_rows


@jit_kernel(do_not_specialize=["rows", "steps"])
def _step(
    matrix_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    col_scale_ptr: tl.tensor,
    next_row_scale_ptr: tl.tensor,
    row_norm_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    rows: int,
    steps: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    partials = partials_ptr + tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    row = tile_rows(tl.program_id(0), ROWS)
    row_scale, source = load(row_scale_ptr + row, row < rows), listed_rows(sources_ptr, row, rows)
    col_scale = column_scales(col_scale_ptr, row, column, WIDTH)
    for _ in range(steps):
        first = row_scaled(matrix_ptr, source, row_scale, column, WIDTH) * col_scale
        # A tile's load waits for its row scales, so they are fetched one step ahead.
        ahead = row + tl.num_programs(0) * ROWS
        scale_ahead, source_ahead = load(row_scale_ptr + ahead, ahead < rows), listed_rows(sources_ptr, ahead, rows)

        norm = row_norms(first, matrix_ptr, col_scale_ptr, source, row_scale, WIDTH, COLUMNS)
        inverse = 1 / (norm + eps)
        tl.store(row_norm_ptr + row, norm, row < rows)
        tl.store(next_row_scale_ptr + row, row_scale * inverse, row < rows)
        first *= inverse
        squares += first * first
        for start in range(COLUMNS, WIDTH, COLUMNS):
            tile = scaled_tile(matrix_ptr, col_scale_ptr, source, row_scale, start + column, WIDTH) * inverse
            total = load(partials + start + column, start + column < WIDTH) + tl.sum(tile * tile, 0, keep_dims=True)
            tl.store(partials + start + column, total, start + column < WIDTH)
        row, row_scale, source = ahead, scale_ahead, source_ahead
    tl.store(partials + column, tl.sum(squares, 0, keep_dims=True), column < WIDTH)


@jit_kernel(do_not_specialize=["count"])
def _finish_columns(
    partials_ptr: tl.tensor,
    count: int,
    col_scale_ptr: tl.tensor,
    col_sumsq_ptr: tl.tensor,
    next_col_scale_ptr: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column, sumsq = own_sums(partials_ptr, count, WIDTH, ROWS, COLUMNS)
    mask = column < WIDTH
    col_scale = tl.div_rn(load(col_scale_ptr + column, mask), tl.sqrt_rn(sumsq) + eps)
    tl.store(col_sumsq_ptr + column, sumsq, mask)
    tl.store(next_col_scale_ptr + column, tl.where(sumsq > 0, col_scale, 0.0), mask)


def step(
    matrix: Tensor,
    row_scale: Tensor,
    col_scale: Tensor,
    eps: float,
    sources: Tensor | None,
    row_norm: Tensor,
    col_sumsq: Tensor,
    next_row_scale: Tensor,
    next_col_scale: Tensor,
) -> None:
    rows, width, tile = len(row_scale), matrix.shape[1], whole_rows(matrix.shape[1], per_thread=32)
    programs, steps = share_rows(rows, tile, row_scale.device)
    # Columns past the first tile are summed in memory.
    partials = (col_sumsq.new_zeros if width > tile.columns else col_sumsq.new_empty)(programs, width)
    _step[(programs,)](
        *(matrix, sources, row_scale, col_scale, next_row_scale, row_norm, partials, rows, steps, eps, width),
        **tile.options(),
    )
    launch_over_sums(_finish_columns, partials, col_scale, col_sumsq, next_col_scale, eps)
