"""The transition between two blocks: one block's update and the next one's projection, in one pass each way."""

from typing import Any

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.mhc.block import enter_forward
from nnkit.kernels.triton.mhc.project_backward import launch
from nnkit.kernels.triton.mhc.streams import sum_splits
from nnkit.kernels.triton.tiles import cdiv, row_tile


@jit_kernel(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["dots_ptr"])
def _sum_dots(
    dots_ptr: tl.tensor,
    grad_comb_ptr: tl.tensor,
    grad_post_ptr: tl.tensor,
    grad_pre_ptr: tl.tensor,
    tokens: int,
    DOTS: tl.constexpr,
    STREAMS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CELLS: tl.constexpr = STREAMS * STREAMS
    token, slot = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (slot < DOTS)
    total = sum_splits(dots_ptr, token, slot, mask, SPLITS, DOTS)
    tl.store(grad_comb_ptr + token * CELLS + slot, total, mask & (slot < CELLS))
    stream = slot - CELLS
    tl.store(grad_post_ptr + token * STREAMS + stream, total, mask & (stream >= 0) & (stream < STREAMS))
    if DOTS > CELLS + STREAMS:
        tl.store(grad_pre_ptr + token * STREAMS + stream - STREAMS, total, mask & (stream >= STREAMS))


def transition_forward(before: Tensor, y: Tensor, last_post: Tensor, last_comb: Tensor, *rest: Any) -> None:
    *entry, x, mixed, pre, post, comb, stats = rest
    enter_forward(x, *entry, mixed, pre, post, comb, stats, update=(y, before, last_post, last_comb))


def transition_backward(*arguments: Any) -> None:
    *inputs, y, before, last_post, last_comb, carried, grad_x, grad_fn, grad_y, grad_post, grad_comb, grad_pre = (
        arguments
    )
    streams, tokens = before.shape[-2], before.shape[:-2].numel()
    count = streams * (streams + 1 + carried)
    dots = launch((None, *inputs), grad_x, grad_fn, (y, before, last_post, last_comb, grad_y), count)
    assert dots is not None
    tile = row_tile(count, 128, 128)
    _sum_dots[(cdiv(tokens, tile.rows),)](
        dots, grad_comb, grad_post, grad_pre, tokens, count, streams, dots.shape[1], **tile.options()
    )
