"""Sums rows of gradient by their key, in a fixed order. Taking the tokens in chunks bounds the rows' memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, loop_bound
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, hardware, power_of_two

SCRATCH_BYTES = 5 * 2**28


def chunks(
    per_sequence: Sequence[Tensor], per_token: Sequence[Tensor], size: int, most: int | None = None
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Parts [sequences, ...] of both lists' tensors, for as many tokens of `size` bytes as fit in the scratch.

    The first of `per_sequence` is [..., S, D]. A chunk is whole sequences, or a part of one.
    """
    lead = per_sequence[0].shape[:-2]
    count, tokens, wave = lead.numel(), per_token[0].shape[len(lead)], hardware(per_token[0].device).multiprocessors
    fitting = max((most or SCRATCH_BYTES) // max(size, 1), 1)
    fitting -= fitting % wave if wave < fitting < tokens else 0
    together = max(fitting // max(tokens, 1), 1)
    shared, own = ([each.view(count, *each.shape[len(lead) :]) for each in some] for some in (per_sequence, per_token))
    for first in range(0, count, together):
        batch = slice(first, first + together)
        for start in range(0, tokens, fitting):
            yield [each[batch] for each in shared], [each[batch, start : start + fitting] for each in own]


def blank_rows(sums: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rows for `sums` [sequences, S, D], and their keys' numbers among all of those. They start as -1, for none."""
    return sums.new_empty((count, sums.shape[-1]), dtype=dtype), sums.new_full((count,), -1, dtype=torch.int32)


@jit_kernel()
def _add_rows(
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    SHUFFLED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    key, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(starts_ptr + key), tl.load(starts_ptr + key + 1)
    if start < stop:
        total, place = tl.zeros((ROWS, COLUMNS), tl.float32), start + tl.arange(0, ROWS)[:, None]
        row = tl.load(order_ptr + place, place < stop, other=-1)
        for _ in range(loop_bound(tl.cdiv(stop - start, ROWS))):
            place += ROWS
            following = tl.load(order_ptr + place, place < stop, other=-1)
            total += load(rows_ptr + row * WIDTH + column[None, :], (row >= 0) & (column < WIDTH)[None, :])
            row = following
        target = sums_ptr + key * WIDTH + column
        if SHUFFLED:
            target += (column // 2 % 4 - column // 8 % 4) * 6
        tl.store(target, tl.load(target, column < WIDTH) + tl.sum(total, 0), column < WIDTH)


def _tile(width: int) -> Tile:
    return Tile(8 if width > 128 else 16, min(max(power_of_two(width), 16), 512), 2 if width > 128 else 1)


def add_rows(rows: Tensor, ids: Tensor, sums: Tensor, shuffled: bool = False) -> None:
    """In `shuffled` rows each 32 columns are a 4 × 4 matrix of pairs, transposed."""
    keys, width = sums.shape[:-1].numel(), sums.shape[-1]
    if keys and len(ids):
        # A sort makes a pass for each byte.
        ascending, order = (ids.short() if keys < 2**15 else ids).sort(stable=True)
        starts = torch.searchsorted(ascending, torch.arange(keys + 1, dtype=ascending.dtype, device=ids.device))
        tile = _tile(width)
        _add_rows[(keys, cdiv(width, tile.columns))](rows, order, starts, sums, width, shuffled, **tile.options())
