"""The sampler. A row takes one of three ways, by its top-k.

- Within the module's own, a selection narrows the row, and one program filters what is left and draws.
- Without any, many programs sum a long row. Top-p and min-p take a second such pass.
- Otherwise one program searches the whole row.
"""

import torch
from torch import Tensor

from nnkit.kernels.triton.selection.bracket import find_bracket
from nnkit.kernels.triton.selection.listing import Listing, list_near_cut
from nnkit.kernels.triton.selection.logprobs import model_logprobs
from nnkit.kernels.triton.selection.piece_draw import draw_by_piece
from nnkit.kernels.triton.selection.request import Request
from nnkit.kernels.triton.selection.row_draw import draw_by_row
from nnkit.kernels.triton.selection.select import Outputs
from nnkit.kernels.triton.selection.summary import summarize
from nnkit.kernels.triton.selection.topk import group_size, select_from_any_length
from nnkit.kernels.triton.selection.window import as_rows

# One program is quicker on rows up to this long.
_SHORT = 4096


def sample_forward(
    logits: Tensor,
    most: int,
    top_ks: Tensor | None,
    temperatures: Tensor | None,
    top_ps: Tensor | None,
    min_ps: Tensor | None,
    temperature: float,
    top_p: float,
    min_p: float,
    seeds: Tensor,
    positions: Tensor | None,
    narrows: bool,
    own_logprobs: Tensor | None,
    top_ids: Tensor | None,
    top_logprobs: Tensor | None,
    ids: Tensor,
    logprobs: Tensor,
) -> None:
    count, vocabulary, per_row = ids.numel(), logits.shape[-1], top_ks is not None
    request = Request(top_ks, temperatures, top_ps, min_ps, most, temperature, top_p, min_p)
    draws, plain = (seeds, positions, ids, logprobs), top_ids is not None
    by_piece = vocabulary > _SHORT and (per_row or most == vocabulary)
    filters = by_piece and (top_ps is not None or min_ps is not None or top_p < 1 or min_p > 0)
    rows = logits if narrows and not (per_row or plain) else _whole_rows(logits)

    summary = None
    if by_piece or plain:
        selected = max(most if narrows else 0, 0 if top_ids is None else top_ids.shape[-1])
        # A selection's groups start at aligned addresses, and the pieces at the row's start.
        group = group_size(as_rows(rows), selected) if selected and rows.stride(0) * rows.itemsize % 16 == 0 else 0
        summary = summarize(rows, request, group, tempered=by_piece, plain=plain, sampled=filters)
    if narrows:
        candidates, best = logits.new_empty((count, most), dtype=torch.int32), logits.new_empty(count, most)
        select_from_any_length(as_rows(rows), None, None, "skip", Outputs(candidates, best), summary and summary.groups)
        draw_by_row(best, candidates, request, draws, range(most + 1), vocabulary)
    rest = range(most + 1 if narrows else 0, vocabulary if by_piece else vocabulary + 1)
    if per_row or most in rest:
        draw_by_row(rows, None, request, draws, rest, vocabulary)
    if summary and by_piece:
        listing = list_near_cut(rows, summary, *find_bracket(rows, request, summary)) if filters else Listing()
        draw_by_piece(rows, request, draws, summary, listing)
    if summary and own_logprobs is not None and top_ids is not None and top_logprobs is not None:
        model_logprobs(rows, summary, ids, own_logprobs, top_ids, top_logprobs)


def _whole_rows(logits: Tensor) -> Tensor:
    """[rows, V], aligned as a contiguous copy is. Another alignment would compile anew, and sum in another order."""
    rows = logits if logits.ndim == 2 else logits.reshape(-1, logits.shape[-1])
    (stride, step), width = rows.stride(), rows.shape[1]
    if step == 1 and rows.data_ptr() % 16 == 0 and (stride == width or stride % 16 == 0 == width % 16):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
