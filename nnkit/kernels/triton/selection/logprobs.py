"""The model's own log-probabilities, of the drawn token and of the best ones, from the first pass's sums."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import await_inputs
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.cuts import tempered
from nnkit.kernels.triton.selection.select import Outputs
from nnkit.kernels.triton.selection.sort import sort_selection
from nnkit.kernels.triton.selection.summary import Summary, load_piece, load_summary
from nnkit.kernels.triton.selection.topk import select_from_any_length
from nnkit.kernels.triton.selection.window import as_rows
from nnkit.kernels.triton.tiles import FUSING, overlapped, power_of_two


@jit_kernel(do_not_specialize=["width", "stride", "pieces", "n"])
def _model_logprobs(
    logits_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    top_logits_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    top_ids_ptr: tl.tensor,
    top_logprobs_ptr: tl.tensor,
    width: int,
    stride: tl.int64,
    pieces: int,
    n: int,
    PIECES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    shape, _, masses = load_summary(pieces_ptr, row, pieces, 1.0, True, PIECES)
    scale = tl.log(tl.sum(masses))
    logit = load_piece(logits_ptr + row * stride, tl.load(ids_ptr + row), width)
    tl.store(logprobs_ptr + row, tl.where(logit > -float("inf"), tempered(logit, shape) - scale, logit))
    if top_logits_ptr is not None:
        slot = tl.arange(0, SLOTS)
        top = load_piece(top_logits_ptr + row * n, slot, n)
        possible = top > -float("inf")
        tl.store(top_logprobs_ptr + row * n + slot, tl.where(possible, tempered(top, shape) - scale, top), slot < n)
        tl.store(top_ids_ptr + row * n + slot, 0, (slot < n) & (possible == 0))


def model_logprobs(
    rows: Tensor, summary: Summary, ids: Tensor, logprobs: Tensor, top_ids: Tensor, top_logprobs: Tensor
) -> None:
    (count, width), n, pieces = rows.shape, top_ids.shape[-1], summary.pieces.shape[2]
    top_logits = rows.new_empty(count, n) if n else None
    if n:
        outputs, window = Outputs(top_ids, top_logits), as_rows(rows)
        select_from_any_length(window, None, None, "skip", outputs, summary.groups)
        sort_selection(outputs, window, None, None)
    pointers = (rows, summary.pieces, ids, top_logits, logprobs, top_ids, top_logprobs)
    sizes = (width, rows.stride(0), pieces, n, power_of_two(pieces), max(power_of_two(n), 128))
    _model_logprobs[(count,)](*pointers, *sizes, **FUSING, **overlapped(rows.device))
