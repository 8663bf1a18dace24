"""The draw from a long row without top-k: first a piece, by the sums of the passes before, and then a token in it."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, loop_bound, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.bracket import Listing
from nnkit.kernels.triton.selection.cuts import find_cut, load_logits, mass, tempered
from nnkit.kernels.triton.selection.request import Request, random_share, shares_of, top_k_of
from nnkit.kernels.triton.selection.summary import Summary, load_piece, load_summary
from nnkit.kernels.triton.tiles import overlapped

# Logits in a tile of the search and of the pieces' lists, and warps.
_SEARCH, _TILE, _WARPS = 2048, 2048, 8


@triton.jit
def _join(lists: tl.tuple, joined_ptr: tl.tensor, TILE: tl.constexpr) -> None:
    """Copies the pieces' lists, which are (pointers, counts), one behind the other, and pads them with -inf."""
    SLOTS: tl.constexpr = TILE // lists[1].shape[0]
    row, start = (lists[0][:, None], lists[1][:, None]), (tl.cumsum(lists[1]) - lists[1])[:, None]
    for step in range(loop_bound(tl.cdiv(tl.max(lists[1]), SLOTS))):
        logit, slot = load_logits(row, step, SLOTS)
        store(joined_ptr + start + slot, logit, slot < row[1])
    padding = tl.sum(lists[1]) + tl.arange(0, 16)
    store(joined_ptr + padding, tl.full((16,), -float("inf"), tl.float32), None)
    # Other threads read the copy.
    tl.debug_barrier()


@triton.jit
def _beyond(lists: tl.tuple, shape: tl.tuple, cut: tl.tensor, lowest: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Of each piece's list, the mass above the cut and the number of ties with it."""
    SLOTS: tl.constexpr = TILE // lists[1].shape[0]
    masses = tl.zeros((lists[1].shape[0], SLOTS), tl.float32)
    row, ties = (lists[0][:, None], lists[1][:, None]), masses
    for step in range(loop_bound(tl.cdiv(tl.max(lists[1]), SLOTS))):
        logit, _ = load_logits(row, step, SLOTS)
        masses += tl.where((logit > cut) & (tempered(logit, shape) >= lowest), mass(logit, shape), 0.0)
        ties += (logit == cut).to(tl.float32)
    return tl.sum(masses, 1), tl.sum(ties, 1)


@triton.jit
def _nucleus(
    lists: tl.tuple,
    joined: tl.tuple,
    shape: tl.tuple,
    wanted: tl.tensor,
    bracket: tl.tuple,
    lowest: tl.tensor,
    SEARCH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The cut among the listed tokens, and for each piece how many ties it keeps, and its kept mass among them."""
    zero = tl.zeros((1, 1), tl.float32)
    row = (joined[0] + zero.to(tl.int32), joined[1])
    cut, above = find_cut(row, shape, wanted + zero, (bracket[0] + zero, bracket[1] + zero), SEARCH)
    cut, above = tl.reshape(cut, ()), tl.reshape(above, ())
    masses, ties = _beyond(lists, shape, cut, lowest, TILE)
    each = tl.where(tempered(cut, shape) >= lowest, mass(cut, shape), 0.0)
    # The first ties are kept.
    left = tl.ceil(tl.div_rn(wanted - above, tl.maximum(each, 2.0**-100))) - (tl.cumsum(ties) - ties)
    ties = tl.minimum(tl.maximum(left, 0.0), ties)
    return cut, ties, masses + ties * each


@jit_kernel(do_not_specialize=["most", "pieces"])
def _draw_by_piece(
    logits_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    joined_ptr: tl.tensor,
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
    TILE: tl.constexpr,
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
        at, exists = tallies_ptr + row * 3 * pieces + piece, piece < pieces
        above, within = tl.load(at, exists, other=0.0), tl.load(at + pieces, exists, other=0.0)
        counts = tl.load(at + 2 * pieces, exists, other=0.0).to(tl.int32)
        low, high = tl.load(bounds_ptr + row * 5), tl.load(bounds_ptr + row * 5 + 1)
        # The best token's mass is 1, so it is always kept.
        wanted, is_listed = tl.maximum(share * tl.sum(masses), 1.0), (heat > 0) & (shape[0] > -float("inf"))
        masses, is_short = above + within, tl.sum(above) + tl.sum(within) < wanted
        # Where the bracket reaches min-p's cut and still falls short, that is the only cut.
        if is_listed & (share < 1) & ((is_short == 0) | (tempered(low, shape) > lowest)):
            listed_ptr += row * pieces * COLUMNS
            joined_ptr += row * pieces * (COLUMNS // 4)
            # A multiple of 16 lets the search load vectors.
            length = tl.cdiv(tl.sum(counts), 16) * 16
            if is_short | (tl.sum(above) >= wanted) | (length >= pieces * (COLUMNS // 4)):
                # The whole row is the list.
                listed_ptr, joined_ptr, length = row_ptr, row_ptr, tl.full((), width, tl.int32)
                above, low, high = tl.zeros_like(above), cut, shape[0]
                counts = tl.minimum(tl.maximum(width - piece * COLUMNS, 0), COLUMNS)
            else:
                _join((listed_ptr + piece * COLUMNS, counts), joined_ptr, TILE)
            lists, wanted = (listed_ptr + piece * COLUMNS, counts), wanted - tl.sum(above)
            cut, ties, masses = _nucleus(lists, (joined_ptr, length), shape, wanted, (low, high), lowest, SEARCH, TILE)
            masses += above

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
    sizes = (width, rows.stride(0), summary.pieces.shape[2], _SEARCH, _TILE)
    options = {"num_warps": _WARPS, **constants, **overlapped(rows.device)}
    _draw_by_piece[(count,)](rows, summary.pieces, *listing, *request, *draws, *sizes, **options)
