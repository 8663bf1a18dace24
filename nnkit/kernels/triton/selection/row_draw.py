"""Filters and draws with one program to a row: for short rows, a top-k's candidates, or a top-k too large to narrow."""

import functools
from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, own_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.cuts import best_logit, find_cut, mass, mass_above, tempered
from nnkit.kernels.triton.selection.draw import column_past, total_weight
from nnkit.kernels.triton.selection.request import Request, random_share, shares_of, top_k_of
from nnkit.kernels.triton.tiles import FUSING, cdiv, overlapped, power_of_two, rows_per_program

# For rows up to each width: columns in a search's tile and in a draw's, and warps.
_TILES = {128: (128, 128, 1), 1024: (512, 512, 4), 4096: (1024, 1024, 8), 2**22: (4096, 8192, 16)}


@jit_kernel(do_not_specialize=["most", "top_k_from", "top_k_below", "vocabulary", "rows"])
def _filter_and_draw(
    logits_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
    most: int,
    temperature: float,
    top_p: float,
    min_p: float,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    top_k_from: int,
    top_k_below: int,
    vocabulary: int,
    rows: int,
    width: int,
    stride: tl.int64,
    ROWS: tl.constexpr,
    SEARCH: tl.constexpr,
    DRAW: tl.constexpr,
) -> None:
    await_inputs()
    number, exists = own_rows(rows, ROWS)
    row = (logits_ptr + number * stride, tl.full((), width, tl.int32))
    top_k = top_k_of(top_ks_ptr, most, vocabulary, number)
    if top_ks_ptr is not None:
        exists &= (top_k >= top_k_from) & (top_k < top_k_below)
        if tl.max(exists.to(tl.int32)) == 0:
            return
    pointers = (temperatures_ptr, top_ps_ptr, min_ps_ptr)
    heat, share, lowest, valid = shares_of(pointers, (temperature, top_p, min_p), top_k, number)

    best = best_logit(row, SEARCH)
    shape, bracket = (best, tl.div_rn(1.0, heat)), (tl.full(number.shape, -float("inf"), tl.float32), best)
    # All above the cut are kept, and the first `ties` of those that equal it.
    cut, ties = tl.where(heat == 0, best, -float("inf")), tl.full(number.shape, 1.0, tl.float32)
    # A narrowed row has only its top-k left.
    if top_ks_ptr is not None or candidates_ptr is None:
        limited = (top_k < width) & (heat > 0)
        if tl.max(limited.to(tl.int32)) > 0:
            found, above = find_cut(row, None, top_k.to(tl.float32), bracket, SEARCH)
            cut, ties = tl.where(limited, found, cut), tl.where(limited, top_k.to(tl.float32) - above, ties)
    limited = (share < 1) & (heat > 0)
    if tl.max(limited.to(tl.int32)) > 0:
        # The best token's mass is 1, so it is always kept.
        wanted = tl.maximum(share * (mass_above(row, shape, cut, SEARCH) + ties * mass(cut, shape)), 1.0)
        found, above = find_cut(row, shape, wanted, bracket, SEARCH)
        count = tl.ceil(tl.div_rn(wanted - above, tl.maximum(mass(found, shape), 2.0**-100)))
        tighter = limited & ((found > cut) | ((found == cut) & (count < ties)))
        cut, ties = tl.where(tighter, found, cut), tl.where(tighter, tl.minimum(count, width), ties)
    last = tl.zeros(number.shape, tl.int32)
    if tl.max(cut) > -float("inf"):
        last = column_past(row, None, (cut,), ties - 1, DRAW)

    kept = (cut, last, lowest)
    total = total_weight(row, shape, kept, DRAW)
    point = tl.umulhi(random_share(seeds_ptr, positions_ptr, number), total.to(tl.uint64))
    column = column_past(row, shape, kept, point, DRAW)

    # A row of nothing but -inf and NaN has no weight.
    drawn = exists & (total > 0)
    logit = tl.load(row[0] + column, drawn).to(tl.float32)
    logprob = tempered(logit, shape) - tl.log(total.to(tl.float32) * 2.0**-40)
    if candidates_ptr is not None:
        column = tl.load(candidates_ptr + number * width + column, drawn)
    tl.store(ids_ptr + number, tl.where(drawn, column, 0), exists)
    tl.store(logprobs_ptr + number, tl.where(valid, tl.where(drawn, logprob, -float("inf")), float("nan")), exists)


@functools.cache
def _settings(width: int, device: torch.device) -> tuple[int, int, dict[str, Any]]:
    search, draw, warps = next(tile for most, tile in _TILES.items() if width <= most)
    if triton.knobs.runtime.interpret:
        # Its time goes by steps, whatever their size.
        search, draw = min(width, 2**15), min(width, 2**13)
    return search, draw, {"num_warps": warps, **FUSING, **overlapped(device)}


def draw_by_row(
    rows: Tensor,
    candidates: Tensor | None,
    request: Request,
    draws: tuple[Tensor | None, ...],
    top_ks: range,
    vocabulary: int,
) -> None:
    """Draws for the rows whose top-k is in `top_ks`. `candidates` has the ids of the logits, if they were narrowed."""
    count, width = rows.shape
    together = rows_per_program(count, power_of_two(width))
    search, draw, options = _settings(power_of_two(width), rows.device)
    sizes = (top_ks.start, top_ks.stop, vocabulary, count, width, rows.stride(0), together, search, draw)
    _filter_and_draw[(cdiv(count, together),)](rows, candidates, *request, *draws, *sizes, **options)
