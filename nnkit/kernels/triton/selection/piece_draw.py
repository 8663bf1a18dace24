"""The draw from a long row without top-k: first a piece, by the sums of the passes before, and then a token in it."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, load, loop_bound
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.bracket import load_bounds
from nnkit.kernels.triton.selection.cuts import find_cut, load_logits, mass, tempered
from nnkit.kernels.triton.selection.listing import (
    ABOVE,
    ABOVE_BIN,
    LEAST,
    LEFT,
    MOST,
    TALLIES,
    WITHIN,
    Listing,
    kept_mass,
)
from nnkit.kernels.triton.selection.request import Request, random_share, shares_of, top_k_of
from nnkit.kernels.triton.selection.summary import Summary, load_piece, load_summary
from nnkit.kernels.triton.tiles import overlapped

# Logits in a tile of the search of a whole row, and in one of the lists. And warps.
_SEARCH, _TILE, _WARPS = 2048, 128, 4


@triton.jit
def _search(row: tl.tuple, shape: tl.tuple, wanted: tl.tensor, bracket: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """The cut, and the mass that the ties with it must make up."""
    zero = tl.zeros((1, 1), tl.float32)
    cut, above = find_cut(row, shape, wanted + zero, (bracket[0] + zero, bracket[1] + zero), COLUMNS)
    return tl.reshape(cut, ()), wanted - tl.reshape(above, ())


@triton.jit
def _kept(lists: tl.tuple, shape: tl.tuple, found: tl.tuple, lowest: tl.tensor, SLOTS: tl.constexpr) -> tl.tuple:
    """How many ties with the cut each piece keeps, and the mass that it keeps of its list."""
    cut, lacking = found
    masses = tl.zeros((lists[1].shape[0], SLOTS), tl.float32)
    ties = masses
    for step in range(loop_bound(tl.cdiv(tl.max(lists[1]), SLOTS))):
        logit, _ = load_logits(lists, step, SLOTS)
        masses += tl.where(logit > cut, kept_mass(logit, shape, lowest), 0.0)
        ties += (logit == cut).to(tl.float32)
    ties, each = tl.sum(ties, 1), kept_mass(cut, shape, lowest)
    # The first ties are kept.
    left = tl.ceil(tl.div_rn(lacking, tl.maximum(each, 2.0**-100))) - (tl.cumsum(ties) - ties)
    ties = tl.minimum(tl.maximum(left, 0.0), ties)
    return ties, tl.sum(masses, 1) + ties * each


@jit_kernel(do_not_specialize=["most", "pieces"])
def _draw_by_piece(
    logits_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    listed_ptr: tl.tensor,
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
    width: int,
    stride: tl.int64,
    pieces: int,
    SEARCH: tl.constexpr,
    SLOTS: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs()
    row, piece = tl.program_id(0).to(tl.int64), tl.arange(0, PIECES)
    row_ptr, top_k = logits_ptr + row * stride, top_k_of(top_ks_ptr, most, width, row)
    if top_k < width:
        return
    pointers, bits = (temperatures_ptr, top_ps_ptr, min_ps_ptr), random_share(seeds_ptr, positions_ptr, row)
    heat, share, lowest, valid = shares_of(pointers, (temperature, top_p, min_p), top_k, row)
    shape, peaks, masses = load_summary(pieces_ptr, row, pieces, tl.div_rn(1.0, heat), False, PIECES)
    cut, ties = tl.full((), -float("inf"), tl.float32), tl.zeros_like(masses)

    if bounds_ptr is not None:
        at, exists = tallies_ptr + row * TALLIES * pieces + piece, piece < pieces
        above, within = load(at + ABOVE * pieces, exists), load(at + WITHIN * pieces, exists)
        above_bin, left = load(at + ABOVE_BIN * pieces, exists), load(at + LEFT * pieces, exists).to(tl.int32)
        least = tl.load(at + LEAST * pieces, exists, other=float("inf"))
        most = tl.load(at + MOST * pieces, exists, other=-float("inf"))
        low, _, best, _, _, wanted = load_bounds(bounds_ptr, row)
        masses, is_short = above + within, tl.sum(above) + tl.sum(within) < wanted
        # Where the bracket reaches min-p's cut and still falls short, that is the only cut.
        if (best > -float("inf")) & (share < 1) & ((is_short == 0) | (tempered(low, shape) > lowest)):
            if is_short | (tl.sum(above) >= wanted):
                # The bracket has missed the cut.
                whole_row = (row_ptr + tl.zeros((1, 1), tl.int32), tl.full((), width, tl.int32))
                cut, lacking = _search(whole_row, shape, wanted, (cut, best), SEARCH)
                lists_ptr, above_bin = row_ptr, tl.zeros_like(above)
                left = tl.minimum(tl.maximum(width - piece * COLUMNS, 0), COLUMNS)
            else:
                lists_ptr = listed_ptr + row * pieces * COLUMNS
                thinned = (lists_ptr + piece[:, None] * COLUMNS, left[:, None])
                lacking = tl.maximum(wanted - tl.sum(above_bin), 2.0**-100)
                cut, lacking = _search(thinned, shape, lacking, (tl.min(least), tl.max(most)), SLOTS)
            lists = (lists_ptr + piece[:, None] * COLUMNS, left[:, None])
            ties, masses = _kept(lists, shape, (cut, lacking), lowest, 4 * SLOTS)
            masses += above_bin

    # Integer weights make the running sums exact. A piece has one only if its peak has, so some token in it does.
    masses = tl.where(heat == 0, (peaks == shape[0]).to(tl.float32), masses)
    weights = tl.where((mass(peaks, shape) >= 2.0**-40) & (peaks > -float("inf")), masses * 2.0**40, 0.0).to(tl.int64)
    total, running = tl.sum(weights), tl.cumsum(weights)
    point = tl.where(heat == 0, 0, tl.umulhi(bits, total.to(tl.uint64)).to(tl.int64))
    chosen = (running > point) & (running - weights <= point)
    within_piece = (point - (running - weights)).to(tl.float64) / tl.maximum(weights, 1).to(tl.float64)

    column = tl.sum(tl.where(chosen, piece, 0)) * COLUMNS + tl.arange(0, COLUMNS)
    logit = load_piece(row_ptr, column, width)
    kept = (logit > cut) & (tempered(logit, shape) >= lowest)
    if bounds_ptr is not None:
        is_tie = logit == cut
        kept |= is_tie & (tl.cumsum(is_tie.to(tl.float32)) <= tl.sum(tl.where(chosen, ties, 0.0)))
    weight = tl.where(kept, mass(logit, shape) * 2.0**40, 0.0).to(tl.int64)
    # The piece's weight differs from its tokens' by rounding, so the point moves as a share.
    whole, running_here = tl.sum(weight), tl.cumsum(weight)
    point = tl.minimum((tl.sum(tl.where(chosen, within_piece, 0.0)) * whole.to(tl.float64)).to(tl.int64), whole - 1)
    drawn = (running_here > point) & (running_here - weight <= point) & (total > 0)
    # The sums have one term each, and none in a row of nothing but -inf and NaN.
    column, logit = tl.sum(tl.where(drawn, column, 0)), tl.sum(tl.where(drawn, logit, 0.0))
    logprob = tl.where(heat == 0, 0.0, tempered(logit, shape) - tl.log(total.to(tl.float32) * 2.0**-40))
    logprob = tl.where(valid, tl.where(total == 0, -float("inf"), logprob), float("nan"))
    tl.store(ids_ptr + row, column)
    tl.store(logprobs_ptr + row, logprob)


def draw_by_piece(
    rows: Tensor, request: Request, draws: tuple[Tensor | None, ...], summary: Summary, listing: Listing
) -> None:
    """Draws for the rows that have no top-k."""
    (count, width), constants = rows.shape, summary.constants()
    sizes = (width, rows.stride(0), summary.pieces.shape[2], _SEARCH, max(_TILE // constants["PIECES"], 1))
    options = {"num_warps": _WARPS, **constants, **overlapped(rows.device)}
    _draw_by_piece[(count,)](rows, summary.pieces, *listing, *request, *draws, *sizes, **options)
