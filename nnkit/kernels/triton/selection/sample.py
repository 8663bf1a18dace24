"""The sampler: a top-k narrows each row where it can, and then one kernel filters what is left and draws.

Rows whose own top-k is larger than that, or unlimited, are drawn by a second launch, from their whole logits.
"""

import functools
from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, own_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.cuts import best_logit, find_cut, mass, mass_above, tempered
from nnkit.kernels.triton.selection.draw import column_past, split_mix, total_weight
from nnkit.kernels.triton.selection.select import Outputs
from nnkit.kernels.triton.selection.topk import select_from_any_length
from nnkit.kernels.triton.selection.window import as_rows
from nnkit.kernels.triton.tiles import FUSING, cdiv, overlapped, power_of_two, rows_per_program

# For rows up to each width: columns in a search's tile and in a draw's, and warps.
_TILES = {128: (128, 128, 1), 1024: (512, 512, 4), 4096: (1024, 1024, 8), 2**22: (4096, 8192, 16)}


@triton.jit
def _setting(settings_ptr: tl.tensor, setting: float, row: tl.tensor) -> tl.tensor:
    return tl.full(row.shape, setting, tl.float32) if settings_ptr is None else tl.load(settings_ptr + row)


@jit_kernel(do_not_specialize=["most", "rows"])
def _filter_and_draw(
    logits_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
    shared_temperature: float,
    shared_top_p: float,
    shared_min_p: float,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    most: tl.int64,
    rows: int,
    width: int,
    stride: tl.int64,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    SEARCH: tl.constexpr,
    DRAW: tl.constexpr,
) -> None:
    await_inputs()
    number, exists = own_rows(rows, ROWS)
    row = (logits_ptr + number * stride, tl.full((), width, tl.int32))
    top_k = tl.full(number.shape, most, tl.int64)
    if top_ks_ptr is not None:
        top_k = tl.load(top_ks_ptr + number).to(tl.int64)
        top_k = tl.where((top_k == 0) | (top_k == -1), 2**62, top_k)
    if REST:
        exists &= top_k > most
        if tl.max(exists.to(tl.int32)) == 0:
            return
    temperature = _setting(temperatures_ptr, shared_temperature, number)
    top_p, min_p = _setting(top_ps_ptr, shared_top_p, number), _setting(min_ps_ptr, shared_min_p, number)
    valid = (top_k > 0) & (temperature >= 0) & (temperature < float("inf"))
    valid &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    temperature, top_p, min_p = temperature.to(tl.float32), top_p.to(tl.float32), min_p.to(tl.float32)
    # The host has checked numbers that all rows share. Selecting among those would slow every pass by 6%.
    if top_ks_ptr is not None or temperatures_ptr is not None or top_ps_ptr is not None or min_ps_ptr is not None:
        temperature, min_p = tl.where(valid, temperature, 0.0), tl.where(valid, min_p, 0.0)

    best = best_logit(row, SEARCH)
    shape, greedy = (best, tl.div_rn(1.0, tl.minimum(temperature, 2.0**126))), temperature == 0
    # All above the cut are kept, and the first `ties` of those that equal it.
    cut, ties = tl.where(greedy, best, -float("inf")), tl.full(number.shape, 1.0, tl.float32)
    limited = (top_k < width) & (temperature > 0)
    if tl.max(limited.to(tl.int32)) > 0:
        found, above = find_cut(row, None, top_k.to(tl.float32), SEARCH)
        cut, ties = tl.where(limited, found, cut), tl.where(limited, top_k.to(tl.float32) - above, ties)
    limited = (top_p < 1) & (temperature > 0)
    if tl.max(limited.to(tl.int32)) > 0:
        # The best token's mass is 1, so it is always kept.
        wanted = tl.maximum(top_p * (mass_above(row, shape, cut, SEARCH) + ties * mass(cut, shape)), 1.0)
        found, above = find_cut(row, shape, wanted, SEARCH)
        count = tl.ceil(tl.div_rn(wanted - above, tl.maximum(mass(found, shape), 2.0**-100)))
        tighter = limited & ((found > cut) | ((found == cut) & (count < ties)))
        cut, ties = tl.where(tighter, found, cut), tl.where(tighter, tl.minimum(count, width), ties)
    last = tl.zeros(number.shape, tl.int32)
    if tl.max(cut) > -float("inf"):
        last = column_past(row, None, (cut,), ties - 1, DRAW)

    kept = (cut, last, tl.minimum(tl.log(min_p), 0.0))
    total = total_weight(row, shape, kept, DRAW)
    bits = split_mix(tl.load(seeds_ptr + number).to(tl.int64).to(tl.uint64))
    if positions_ptr is not None:
        bits = split_mix(bits ^ tl.load(positions_ptr + number).to(tl.int64).to(tl.uint64))
    column = column_past(row, shape, kept, tl.umulhi(bits << 1, total.to(tl.uint64)), DRAW)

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


def sample_forward(
    logits: Tensor,
    most: int | None,
    top_ks: Tensor | None,
    temperatures: Tensor | None,
    top_ps: Tensor | None,
    min_ps: Tensor | None,
    temperature: float,
    top_p: float,
    min_p: float,
    seeds: Tensor,
    positions: Tensor | None,
    narrow_first: bool,
    ids: Tensor,
    logprobs: Tensor,
) -> None:
    count, shared = ids.numel(), (temperature, top_p, min_p)
    request = (top_ks, temperatures, top_ps, min_ps, *shared, seeds, positions, ids, logprobs)

    def draw(rows: Tensor, candidates: Tensor | None, rest: bool) -> None:
        width = rows.shape[1]
        together = rows_per_program(count, power_of_two(width))
        search, drawn, options = _settings(power_of_two(width), rows.device)
        sizes = (min(most or 2**62, 2**62), count, width, rows.stride(0), rest, together, search, drawn)
        _filter_and_draw[(cdiv(count, together),)](rows, candidates, *request, *sizes, **options)

    narrows = most is not None and narrow_first
    if most is not None and narrows:
        candidates, rows = logits.new_empty((count, most), dtype=torch.int32), logits.new_empty(count, most)
        select_from_any_length(as_rows(logits), None, None, "skip", Outputs(candidates, rows))
        draw(rows, candidates, False)
    if not narrows or top_ks is not None:
        draw(_whole_rows(logits), None, narrows)


def _whole_rows(logits: Tensor) -> Tensor:
    """[rows, V], aligned as a contiguous copy is. Another alignment would compile anew, and sum in another order."""
    rows = logits if logits.ndim == 2 else logits.reshape(-1, logits.shape[-1])
    (stride, step), width = rows.stride(), rows.shape[1]
    if step == 1 and rows.data_ptr() % 16 == 0 and (stride == width or stride % 16 == 0 == width % 16):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
