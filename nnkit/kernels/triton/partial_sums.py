"""Adds up per-program partial sums in a fixed order, which atomics would not."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, load, store
from nnkit.kernels.triton.launch import Kernel, jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, loop_count, power_of_two


@triton.jit
def own_sums(
    partials_ptr: tl.tensor, count: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's columns of partials [count, WIDTH], and their sums."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS).to(tl.int64)[:, None]
        total += load(partials_ptr + row * WIDTH + column[None, :], (row < count) & (column < WIDTH)[None, :])
    return column, tl.sum(total, 0)


def launch_over_sums(kernel: Kernel, partials: Tensor, *arguments: object) -> None:
    """Launch a kernel that starts with `own_sums` of partials [count, ...]."""
    width = partials.shape[1:].numel()
    # The interpreter's time goes by programs, so it takes few.
    columns = min(max(power_of_two(width) // (2 if INTERPRETED else 256), 16), 512)
    # Narrow partials come in long stacks and occupy few programs, so those take more rows at a time.
    tile = Tile(512, columns, 8) if columns == 16 else Tile(2048 // columns, columns)
    kernel[(cdiv(width, columns),)](partials, loop_count(partials.shape[0]), *arguments, WIDTH=width, **tile.options())


@jit_kernel(do_not_specialize=["count"])
def _sum_partials(
    partials_ptr: tl.tensor,
    count: int,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column, total = own_sums(partials_ptr, count, WIDTH, ROWS, COLUMNS)
    store(out_ptr + column, total, column < WIDTH)


def sum_partials(partials: Tensor, out: Tensor) -> None:
    launch_over_sums(_sum_partials, partials, out)
