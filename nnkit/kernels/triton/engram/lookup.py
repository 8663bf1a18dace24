"""engram_lookup, forward. The table may lie in pinned host memory, which the GPU then reads across the bus."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.quant.formats import from_e4m3, from_e8m0
from nnkit.kernels.triton.tiles import ASSERTING, Tile, cdiv, loop_count, row_tile

_GROUP = 32
# Enough reads in flight to fill the bus, on few enough multiprocessors to leave the rest to the layers before.
_HOST_PROGRAMS = 32


@triton.jit
def _own_rows(rows_ptr: tl.tensor, order_ptr: tl.tensor, lookup: tl.tensor, lookups: int, last_row: int) -> tl.tuple:
    """For these lookups: the table's rows, which of them may be read, and the output's rows."""
    row = tl.load(rows_ptr + lookup, lookup < lookups, other=0).to(tl.int64)
    target = lookup if order_ptr is None else tl.load(order_ptr + lookup, lookup < lookups, other=0)
    return row, (row >= 0) & (row <= last_row), target


@jit_kernel(do_not_specialize=["lookups", "steps", "last_row"])
def _lookup(
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lookups: int,
    steps: int,
    last_row: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for step in range(steps):
        lookup = tile_rows(step * tl.num_programs(0) + tl.program_id(0), ROWS)
        row, valid, target = _own_rows(rows_ptr, order_ptr, lookup, lookups, last_row)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = (lookup < lookups) & (column < WIDTH)
            found = tl.load(table_ptr + row * WIDTH + column, mask & valid, other=0.0)
            tl.store(out_ptr + target * WIDTH + column, found, mask)
        tl.device_assert(valid, "rows: expected ids from 0 to num_rows - 1")


@jit_kernel(do_not_specialize=["lookups", "steps", "last_row"])
def _lookup_fp8(
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lookups: int,
    steps: int,
    last_row: int,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A tile's row is one scale's group. Loads as narrow as the stores spare a change of layout between them.
    column = tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]
    for step in range(steps):
        group = tile_rows(step * tl.num_programs(0) + tl.program_id(0), ROWS)
        live = group // GROUPS < lookups
        row, valid, target = _own_rows(rows_ptr, order_ptr, group // GROUPS, lookups, last_row)
        source, target = row * GROUPS + group % GROUPS, target * GROUPS + group % GROUPS
        codes = tl.load(table_ptr + source * COLUMNS + column, live & valid, other=0)
        scales = tl.load(scales_ptr + source, live & valid, other=0)
        store(out_ptr + target * COLUMNS + column, from_e4m3(codes) * from_e8m0(scales), live)
        tl.device_assert(valid, "rows: expected ids from 0 to num_rows - 1")


def _tile(table: Tensor) -> Tile:
    if table.dtype == torch.float8_e4m3fn:
        return Tile(128, _GROUP, 4)
    return row_tile(table.shape[1], 1024, 8192 // table.itemsize, 4)


def copy_rows(rows: Tensor, table: Tensor, out: Tensor) -> None:
    (num_rows, width), tile = table.shape, _tile(table)
    tiles = cdiv(len(rows), tile.rows)
    sizes = (len(rows), loop_count(cdiv(tiles, _HOST_PROGRAMS)), num_rows - 1)
    _lookup[(min(tiles, _HOST_PROGRAMS),)](rows, None, table, out, *sizes, width, **tile.options(), **ASSERTING)


def lookup_forward(rows: Tensor, table: Tensor, scales: Tensor | None, out: Tensor) -> None:
    (num_rows, width), lookups, tile = table.shape, rows.numel(), _tile(table)
    pieces = 1 if scales is None else width // _GROUP
    tiles = cdiv(lookups * pieces, tile.rows)
    programs, order = max(tiles, 1), None
    if table.device != rows.device:
        # Translating host addresses sets the pace, and neighbours in the table share their translations.
        rows, order = rows.flatten().sort()
        programs = min(programs, _HOST_PROGRAMS)
    # The last row, unlike the count of 2³¹, always fits the same int32.
    sizes = (lookups, loop_count(cdiv(tiles, programs)), num_rows - 1)
    if scales is None:
        _lookup[(programs,)](rows, order, table, out, *sizes, width, **tile.options(), **ASSERTING)
    else:
        codes = table.view(torch.uint8)
        _lookup_fp8[(programs,)](rows, order, codes, scales, out, *sizes, pieces, **tile.options(), **ASSERTING)
