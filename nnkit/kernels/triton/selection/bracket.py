"""Brackets top-p's cut of a long row from a sample of it.

Masses here are in units of the mass that top-p drops, so the cut is where those of the lowest tokens add up to 1.
A wrong bracket costs only time: the draw notices, and searches the whole row.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, narrow
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.cuts import mass, tempered
from nnkit.kernels.triton.selection.request import Request, shares_of, top_k_of
from nnkit.kernels.triton.selection.summary import Summary, load_piece, load_summary
from nnkit.kernels.triton.tiles import overlapped

# The bracket's margin on each side, in standard deviations of the sample's estimate.
_MARGIN = tl.constexpr(4.0)
_STEPS, _WARPS = 128, 16
# Into which the second pass divides the bracket.
BINS = tl.constexpr(512)


@triton.jit
def load_bounds(bounds_ptr: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The bracket's ends, the best logit, 1/temperature, min-p's lowest tempered logit, and the mass top-p wants."""
    at = bounds_ptr + row * 6
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@jit_kernel(do_not_specialize=["most", "pieces"])
def _bracket(
    pieces_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
    most: int,
    temperature: float,
    top_p: float,
    min_p: float,
    bounds_ptr: tl.tensor,
    bins_ptr: tl.tensor,
    width: int,
    pieces: int,
    SPACING: tl.constexpr,
    STEPS: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = samples_ptr.dtype.element_ty
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    top_k, pointers = top_k_of(top_ks_ptr, most, width, row), (temperatures_ptr, top_ps_ptr, min_ps_ptr)
    heat, share, lowest, _ = shares_of(pointers, (temperature, top_p, min_p), top_k, row)
    samples = pieces * (COLUMNS // SPACING)
    sample = load_piece(samples_ptr + row * samples, tl.arange(0, PIECES * COLUMNS // SPACING), samples)
    shape, _, masses = load_summary(pieces_ptr, row, pieces, tl.div_rn(1.0, heat), False, PIECES)
    best, limited = shape[0], (share < 1) & (heat > 0) & (shape[0] > -float("inf"))
    total = tl.sum(masses)
    dropped = tl.where(limited, (1 - share) * total, 1.0)

    # The histogram's steps are even in the logarithm, from a mass of 1/width, below which no cut can lie, up to 1/16.
    spread = tl.log(tl.full((), width, tl.float32))
    start, step = tl.log(dropped) - spread, (spread - 2.77) / (STEPS - 1)
    place = (tempered(sample, shape) - start) * (1 / step)
    binned = tl.minimum(tl.maximum(place, -1.0), STEPS - 1).to(tl.int32)
    counts = tl.histogram(tl.where(place >= 0, binned, STEPS - 1), STEPS)
    beneath = tl.sum(tl.where(place < 0, mass(sample, shape), 0.0)) / dropped
    edge = (tl.arange(0, STEPS) + 1) * step - spread
    estimate = SPACING * (beneath + tl.cumsum(counts * tl.exp(edge - step / 2)))
    # No token below an edge outweighs it, so this bounds the estimate's variance. The margins are Bernstein's.
    variance = SPACING * tl.exp(edge)
    margin, is_real = _MARGIN * tl.sqrt(variance), tl.arange(0, STEPS) < STEPS - 1
    low = tl.max(tl.where(is_real & (estimate + margin <= 1), edge, -spread))
    is_past = is_real & (estimate >= 1 + margin + _MARGIN * _MARGIN / 3 * variance)
    high = tl.min(tl.where(is_past, edge, float("inf")))

    # As logits, of which the best needs no margin.
    low, high = tl.minimum(low + tl.log(dropped), 0.0), tl.minimum(high + tl.log(dropped), 0.0)
    low = narrow(tl.where(best < float("inf"), best + low * heat, best), DTYPE).to(tl.float32)
    high = narrow(tl.where(best < float("inf"), best + high * heat, best), DTYPE).to(tl.float32)
    at = bounds_ptr + row * 6
    # Without top-p the bracket is empty, and every token lies above it.
    tl.store(at, tl.where(limited, low, float("inf")))
    tl.store(at + 1, tl.where(limited, high, -float("inf")))
    # A best of -inf spares a row the second pass.
    tl.store(at + 2, tl.where((top_k == width) & (heat > 0), best, -float("inf")))
    tl.store(at + 3, shape[1])
    tl.store(at + 4, lowest)
    # The best token's mass is 1, so it is always kept.
    tl.store(at + 5, tl.maximum(share * total, 1.0))
    tl.store(bins_ptr + row * BINS + tl.arange(0, BINS), 0)


def find_bracket(rows: Tensor, request: Request, summary: Summary) -> tuple[Tensor, Tensor]:
    """Each row's bounds, and its bins [rows, BINS], still empty, for the masses within the bracket."""
    (count, width), pieces = rows.shape, summary.pieces.shape[2]
    bounds, bins = summary.pieces.new_empty(count, 6), rows.new_empty((count, BINS.value), dtype=torch.int64)
    options = {"num_warps": _WARPS, **summary.constants(), **overlapped(rows.device)}
    sizes = (width, pieces, summary.spacing, _STEPS)
    _bracket[(count,)](summary.pieces, summary.samples, *request, bounds, bins, *sizes, **options)
    return bounds, bins
