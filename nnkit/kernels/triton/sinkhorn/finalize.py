"""sinkhorn_finalize: alpha·U with unit rows, stored as it is or applied straight to a weight."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.rounding import round_stochastically
from nnkit.kernels.triton.sinkhorn.scaled import listed_rows, row_norms, scaled_tile, whole_rows
from nnkit.kernels.triton.tiles import cdiv, loop_count

# The bus sets the pace for a weight in host memory, so most multiprocessors are left to other work.
_HOST_PROGRAMS = 64


@triton.jit
def _emit(
    balanced: tl.tensor,
    out_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    weight_decay: float,
    row: tl.tensor,
    written: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    out, mask = out_ptr + row * WIDTH + column, written & (column < WIDTH)
    if lr_ptr is not None:
        lr = tl.load(lr_ptr)
        balanced = load(out, mask) * (1 - lr * weight_decay) - lr * balanced
    if seed_ptr is not None:
        balanced = round_stochastically(balanced, tl.load(seed_ptr), row, column, out_ptr.dtype.element_ty)
    store(out, balanced, mask)


@jit_kernel(do_not_specialize=["rows", "steps"])
def _finalize(
    matrix_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    col_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    rows: int,
    steps: int | None,
    eps: float,
    alpha: float,
    weight_decay: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    for step in range(1 if steps is None else steps):
        row = tile_rows(step * tl.num_programs(0) + tl.program_id(0), ROWS)
        written = row < rows
        row_scale = load(row_scale_ptr + row, written)
        if lr_ptr is not None:
            # Only decay changes a masked row of a weight.
            written &= (row_scale != 0) | (weight_decay != 0)
        source, target = listed_rows(sources_ptr, row, rows), listed_rows(targets_ptr, row, rows)
        first = scaled_tile(matrix_ptr, col_scale_ptr, source, row_scale, column, WIDTH)
        inverse = 1 / (row_norms(first, matrix_ptr, col_scale_ptr, source, row_scale, WIDTH, COLUMNS) + eps)
        _emit(first * inverse * alpha, out_ptr, lr_ptr, seed_ptr, weight_decay, target, written, column, WIDTH)
        for start in range(COLUMNS, WIDTH, COLUMNS):
            later = start + column
            tile = scaled_tile(matrix_ptr, col_scale_ptr, source, row_scale, later, WIDTH)
            _emit(tile * inverse * alpha, out_ptr, lr_ptr, seed_ptr, weight_decay, target, written, later, WIDTH)


def descend(
    matrix: Tensor,
    row_scale: Tensor,
    col_scale: Tensor,
    eps: float,
    alpha: float,
    weight: Tensor,
    lr: Tensor | None,
    weight_decay: float,
    rounding_seed: Tensor | None,
    sources: Tensor | None,
    targets: Tensor | None,
) -> None:
    rows, width, tile = len(row_scale), matrix.shape[1], whole_rows(matrix.shape[1], per_thread=16)
    programs, steps = cdiv(rows, tile.rows), None
    if weight.device != row_scale.device:
        programs, steps = min(programs, _HOST_PROGRAMS), loop_count(cdiv(programs, _HOST_PROGRAMS))
    _finalize[(programs,)](
        *(matrix, sources, row_scale, col_scale, weight, targets, lr, rounding_seed),
        *(rows, steps, eps, alpha, weight_decay, width),
        **tile.options(),
    )


def finalize(matrix: Tensor, row_scale: Tensor, col_scale: Tensor, eps: float, alpha: float, out: Tensor) -> None:
    descend(matrix, row_scale, col_scale, eps, alpha, out, None, 0.0, None, None, None)
