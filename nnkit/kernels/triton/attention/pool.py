"""The compressor's pooling. A program holds all of an entry's rows, for some of its channels."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.partial_sums import sum_partials
from nnkit.kernels.triton.tiles import Tile, cdiv, power_of_two, share_rows


@triton.jit
def _own_slots(SIZES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Slots [ROWS, 1], this program's channels [1, COLUMNS], their offsets in the bias, and which of those exist."""
    RATIO: tl.constexpr = SIZES[0]
    slot, column = tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offsets = (slot % RATIO * SIZES[1] + slot // RATIO) * SIZES[2] + column
    return slot, column, offsets, (slot < RATIO * SIZES[1]) & (column < SIZES[2])


@triton.jit
def _weigh(
    sources: tl.tuple, slots: tl.tuple, entry: tl.tensor, total: int, entries: int, length: int, SIZES: tl.constexpr
) -> tl.tuple:
    """An entry's values and their shares, where they lie, and which exist."""
    RATIO: tl.constexpr = SIZES[0]
    values_ptr, gates_ptr, bias_ptr, spans_ptr = sources
    slot, column, offsets, exists = slots
    begin, end = tl.load(spans_ptr + 2 * entry, entry < total, 0), tl.load(spans_ptr + 2 * entry + 1, entry < total, 0)
    row = end - RATIO * SIZES[1] + slot
    present = exists & (row >= tl.maximum(begin, 0)) & (row < length)
    at = ((entry // entries * length + row) * SIZES[1] + slot // RATIO) * SIZES[2] + column
    logits = tl.where(present, load(gates_ptr + at, present) + load(bias_ptr + offsets, exists), -3.4e38)
    weights = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
    return load(values_ptr + at, present), weights / tl.sum(weights, 0, keep_dims=True), at, present


@jit_kernel(do_not_specialize=["total", "entries", "length"])
def _pool(
    values_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total: int,
    entries: int,
    length: int,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry, slots = tl.program_id(0).to(tl.int64), _own_slots(SIZES, ROWS, COLUMNS)
    sources = (values_ptr, gates_ptr, bias_ptr, spans_ptr)
    values, shares, _, _ = _weigh(sources, slots, entry, total, entries, length, SIZES)
    store(out_ptr + entry * SIZES[2] + slots[1], tl.sum(values * shares, 0, keep_dims=True), slots[1] < SIZES[2])


@jit_kernel(do_not_specialize=["total", "entries", "length", "turns"])
def _pool_backward(
    values_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_values_ptr: tl.tensor,
    grad_gates_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    total: int,
    entries: int,
    length: int,
    turns: int,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, slots = tl.program_id(0).to(tl.int64), _own_slots(SIZES, ROWS, COLUMNS)
    sources, grad_bias = (values_ptr, gates_ptr, bias_ptr, spans_ptr), tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(turns):
        entry = program + turn * tl.num_programs(0)
        values, shares, at, present = _weigh(sources, slots, entry, total, entries, length, SIZES)
        grad = load(grad_ptr + entry * SIZES[2] + slots[1], tl.where(entry < total, slots[1] < SIZES[2], False))
        grad_gates = tl.where(present, shares * grad * (values - tl.sum(values * shares, 0, keep_dims=True)), 0.0)
        store(grad_values_ptr + at, shares * grad, present)
        store(grad_gates_ptr + at, grad_gates, present)
        grad_bias += grad_gates
    tl.store(partials_ptr + program * (SIZES[0] * SIZES[1] * SIZES[2]) + slots[2], grad_bias, slots[3])


def _settings(bias: Tensor, blocks: int) -> tuple[tuple[int, int, int], Tile]:
    """(ratio, blocks, an entry's channels), and the tile."""
    ratio, width = bias.shape[0], bias.shape[1] // blocks
    rows = power_of_two(ratio * blocks)
    columns = min(max(2048 // rows, 16), power_of_two(width))
    return (ratio, blocks, width), Tile(rows, columns, min(max(rows * columns // 512, 1), 16), occupancy=4)


def pool_forward(values: Tensor, gates: Tensor, bias: Tensor, spans: Tensor, blocks: int, out: Tensor) -> None:
    (sizes, tile), total = _settings(bias, blocks), spans.shape[:-1].numel()
    arguments = (values, gates, bias, spans, out, total, spans.shape[-2], values.shape[-2], sizes)
    _pool[(total, cdiv(sizes[2], tile.columns))](*arguments, **tile.options())


def pool_backward(
    grad: Tensor,
    values: Tensor,
    gates: Tensor,
    bias: Tensor,
    spans: Tensor,
    blocks: int,
    grad_values: Tensor,
    grad_gates: Tensor,
    grad_bias: Tensor,
) -> None:
    (sizes, tile), total = _settings(bias, blocks), spans.shape[:-1].numel()
    siblings = cdiv(sizes[2], tile.columns)
    programs, turns = share_rows(total, tile._replace(rows=1), values.device, siblings)
    partials = bias.new_empty((programs, *bias.shape), dtype=torch.float32)
    # Rows outside every entry get no gradient.
    outputs = (grad_values.zero_(), grad_gates.zero_(), partials)
    counts = (total, max(spans.shape[-2], 1), values.shape[-2], turns)
    _pool_backward[(programs, siblings)](values, gates, bias, spans, grad, *outputs, *counts, sizes, **tile.options())
    sum_partials(partials, grad_bias)
