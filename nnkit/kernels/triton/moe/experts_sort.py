"""A stable counting sort of the slots (token, choice) by expert. A slot's place in that order is its row."""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.experts_operands import store_span
from nnkit.kernels.triton.tiles import FUSING, cdiv

# Slots per program, and experts per step. Each is compared with each.
_CHUNK = 128
_EXPERT_BLOCK = 64


class Order(NamedTuple):
    """Where the rows lie. The tables hold spans: (expert, first row, count of rows)."""

    # By slot: its row, or -1 if it is skipped.
    places: Tensor
    # A span for each tile of rows, and spans of no rows where there are fewer tiles than there could be.
    tiles: Tensor
    # How many tiles there are, where the empty spans all come last.
    tile_count: Tensor | None = None
    # By row: its token, and its routing weight.
    owners: Tensor | None = None
    row_weights: Tensor | None = None
    # A span for each expert, the busiest first, so that no long sum starts last.
    experts: Tensor | None = None


@triton.jit
def load_experts(indices_ptr: tl.tensor, slot: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The slots' experts in int32, and EXPERTS for those that are skipped."""
    index = tl.load(indices_ptr + slot, slot < slots, other=-1)
    return tl.where((index >= 0) & (index < EXPERTS), index, EXPERTS).to(tl.int32)


@jit_kernel(do_not_specialize=["slots"])
def _count_slots(
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    slots: int,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    chosen = load_experts(indices_ptr, chunk * CHUNK + tl.arange(0, CHUNK), slots, EXPERTS)
    for start in range(0, EXPERTS, BLOCK):
        expert = start + tl.arange(0, BLOCK)
        count = tl.sum((chosen[:, None] == expert[None, :]).to(tl.int32), 0)
        tl.store(counts_ptr + expert.to(tl.int64) * tl.num_programs(0) + chunk, count, expert < EXPERTS)


@jit_kernel(do_not_specialize=["chunks"])
def _scan_counts(
    counts_ptr: tl.tensor, earlier_ptr: tl.tensor, loads_ptr: tl.tensor, chunks: int, BLOCK: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    start, total = 0, 0
    while start < chunks:
        chunk = start + tl.arange(0, BLOCK)
        at = expert.to(tl.int64) * chunks + chunk
        count = tl.load(counts_ptr + at, chunk < chunks, other=0)
        tl.store(earlier_ptr + at, total + tl.cumsum(count, 0) - count, chunk < chunks)
        total += tl.sum(count)
        start += BLOCK
    tl.store(loads_ptr + expert, total)


@triton.jit
def _list_expert(
    expert: tl.tensor,
    loads_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_count_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one expert's entries of every table."""
    count = tl.load(loads_ptr + expert)
    first, first_tile, busier = 0, 0, 0
    for start in range(0, EXPERTS, BLOCK):
        other = start + tl.arange(0, BLOCK)
        load = tl.load(loads_ptr + other, other < EXPERTS, other=0)
        first += tl.sum(tl.where(other < expert, load, 0))
        first_tile += tl.sum(tl.where(other < expert, tl.cdiv(load, ROWS), 0))
        busier += tl.sum(tl.where(other < expert, load >= count, load > count).to(tl.int32))
    store_span(experts_ptr, busier, (expert, first, count), None)
    tiles = tl.cdiv(count, ROWS)
    if expert == EXPERTS - 1:
        tl.store(tile_count_ptr, first_tile + tiles)
    done = 0
    while done < tiles:
        tile = done + tl.arange(0, BLOCK)
        span = (expert, first + tile * ROWS, tl.minimum(count - tile * ROWS, ROWS))
        store_span(tiles_ptr, first_tile + tile, span, tile < tiles)
        done += BLOCK


@jit_kernel(do_not_specialize=["slots"])
def _place_slots(
    indices_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    loads_ptr: tl.tensor,
    places_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tile_count_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    slots: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, chunks = tl.program_id(0), tl.cdiv(slots, CHUNK)
    if program < chunks:
        slot = program * CHUNK + tl.arange(0, CHUNK)
        chosen = load_experts(indices_ptr, slot, slots, EXPERTS)
        routed = chosen < EXPERTS
        row = tl.load(earlier_ptr + chosen.to(tl.int64) * chunks + program, routed, other=0)
        row += tl.sum(((chosen[:, None] == chosen[None, :]) & (slot[:, None] < slot[None, :])).to(tl.int32), 0)
        for start in range(0, EXPERTS, BLOCK):
            expert = start + tl.arange(0, BLOCK)[:, None]
            load = tl.load(loads_ptr + expert, expert < EXPERTS, other=0)
            row += tl.sum(tl.where(expert < chosen[None, :], load, 0), 0)
        tl.store(places_ptr + slot, tl.where(routed, row, -1), slot < slots)
        tl.store(owners_ptr + row, slot // TOP_K, routed)
        tl.store(row_weights_ptr + row, tl.load(weights_ptr + slot, routed).to(tl.float32), routed)
    if program < EXPERTS:
        _list_expert(program, loads_ptr, tiles_ptr, tile_count_ptr, experts_ptr, EXPERTS, ROWS, 4 * BLOCK)


def sort_slots(
    indices: Tensor, weights: Tensor, experts: int, rows: int, kept: tuple[Tensor, Tensor] | None = None
) -> Order:
    """Their order, in tiles of `rows` rows. Its `owners` and `experts` go into `kept`, if that is given."""
    slots, top_k = indices.numel(), indices.shape[-1]
    chunks = cdiv(slots, _CHUNK)

    def integers(*shape: int) -> Tensor:
        return indices.new_empty(shape, dtype=torch.int32)

    counts, earlier, loads = integers(experts, chunks), integers(experts, chunks), integers(experts)
    owners, spans = kept or (integers(slots), integers(experts, 3))
    order = Order(
        places=integers(slots // top_k, top_k),
        # Each expert with rows adds at most one tile that is not full.
        tiles=integers(slots // rows + min(experts, slots), 3).zero_(),
        tile_count=integers(1),
        owners=owners,
        row_weights=weights.new_empty(slots, dtype=torch.float32),
        experts=spans,
    )
    _count_slots[(chunks,)](indices, counts, slots, experts, _CHUNK, _EXPERT_BLOCK, **FUSING)
    _scan_counts[(experts,)](counts, earlier, loads, chunks, 1024, **FUSING)
    _place_slots[(max(chunks, experts),)](
        indices, weights, earlier, loads, *order, slots, experts, top_k, rows, _CHUNK, _EXPERT_BLOCK, **FUSING
    )
    return order
