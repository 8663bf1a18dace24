"""The draw among the tokens that the cuts keep, in the order of their columns.

Weights are integers here, so that running sums are exact and no random bits can reach a weight of 0.
What is kept is the tuple (cut, last column that may equal it, lowest tempered logit), each [ROWS, 1].
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import loop_bound
from nnkit.kernels.triton.selection.cuts import load_logits, mass, tempered


@triton.jit
def _weights(row: tl.tuple, shape: tl.tuple, kept: tl.tuple, step: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """2⁴⁰ times the mass of what is kept. If `shape` is None, 1 for each logit that equals the cut."""
    logit, column = load_logits(row, step, COLUMNS)
    if shape is None:
        weights = (logit == kept[0]).to(tl.int32)
    else:
        within = (logit > kept[0]) | ((logit == kept[0]) & (column <= kept[1]))
        within &= (tempered(logit, shape) >= kept[2]) & (logit > -float("inf"))
        weights = tl.where(within, mass(logit, shape) * 2.0**40, 0.0).to(tl.int64)
    return weights


@triton.jit
def total_weight(row: tl.tuple, shape: tl.tuple, kept: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    total = tl.zeros((row[0].shape[0], COLUMNS), tl.int64)
    for step in range(loop_bound(tl.cdiv(row[1], COLUMNS))):
        total += _weights(row, shape, kept, step, COLUMNS)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def column_past(row: tl.tuple, shape: tl.tuple, kept: tl.tuple, point: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The first column at which the running weight exceeds `point`, or one past the row if it never does."""
    tile, point = tl.zeros(row[0].shape, tl.int32), point.to(tl.int64)
    for step in range(loop_bound(tl.cdiv(row[1], COLUMNS) - 1)):
        weight = tl.sum(_weights(row, shape, kept, step, COLUMNS), 1, keep_dims=True)
        passed = (tile == step) & (weight <= point)
        tile, point = tile + passed.to(tl.int32), point - tl.where(passed, weight, 0)
    running = tl.cumsum(_weights(row, shape, kept, tile, COLUMNS), 1)
    return tile * COLUMNS + tl.sum((running <= point).to(tl.int32), 1, keep_dims=True)
