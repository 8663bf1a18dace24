"""Scores a chunk of tokens, summing the heads in registers, and hands the chunk to the top-k."""

import torch
from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.attention.parts import padded, product_options
from nnkit.kernels.triton.attention.row_sums import chunks
from nnkit.kernels.triton.device import load, loop_bound
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.product_tiles import ProductTile, add_product
from nnkit.kernels.triton.selection.select import Outputs
from nnkit.kernels.triton.selection.topk import select_from_any_length
from nnkit.kernels.triton.selection.window import as_rows
from nnkit.kernels.triton.tiles import cdiv, hardware

SCORE_BYTES = 2**29
# Tokens that pass by one program's keys.
_GROUP = 64


@jit_kernel(do_not_specialize=["tokens", "length", "stride"])
def _score_keys(
    q_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    begin_ptr: tl.tensor,
    end_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    tokens: int,
    length: int,
    stride: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tiles, groups, member = tl.cdiv(length, KEYS), tl.cdiv(tokens, GROUP), tl.arange(0, GROUP)
    group, lowest = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS
    sequence, start = (group // groups).to(tl.int64), group % groups * GROUP
    first_token, exists = sequence * tokens + start, start + member < tokens
    begins, ends = (
        tl.load(begin_ptr + first_token + member, exists, 0),
        tl.load(end_ptr + first_token + member, exists, 0),
    )
    sees = tl.maximum(begins, lowest) < tl.minimum(ends, lowest + KEYS)
    first, stop = tl.min(tl.where(sees, member, GROUP)), tl.max(tl.where(sees, member + 1, 0))
    if first < stop:
        key, channel = lowest + tl.arange(0, KEYS), tl.arange(0, DEPTH)
        inside = (key < length)[:, None] & (channel < WIDTH)[None, :]
        keys = tl.load(keys_ptr + (sequence * length + key[:, None]) * WIDTH + channel[None, :], inside, other=0.0)
        for within in range(loop_bound(first), loop_bound(stop)):
            token, total = first_token + within, tl.zeros((KEYS,), tl.float32)
            for first_head in range(0, HEADS, COLUMNS):
                head = first_head + tl.arange(0, COLUMNS)[None, :]
                row, is_head = token * HEADS + head, head < HEADS
                q = tl.load(q_ptr + row * WIDTH + channel[:, None], is_head & (channel < WIDTH)[:, None], other=0.0)
                products = add_product(tl.zeros((KEYS, COLUMNS), tl.float32), keys, q, PRECISION)
                total += tl.sum(tl.maximum(products, 0.0, tl.PropagateNan.ALL) * load(weights_ptr + row, is_head), 1)
            tl.store(scores_ptr + token * stride + key, tl.where(total == total, total, float("inf")), key < length)


def _tile(q: Tensor) -> ProductTile:
    depth = padded(q.shape[-1])
    if depth * q.element_size() <= 256 and q.element_size() == 2:
        large = hardware(q.device).large_shared_memory
        return ProductTile(256 if large else 128, min(padded(q.shape[-2]), 64), depth, 4, 3 if large else 2)
    return ProductTile(64 if depth * q.element_size() <= 512 else 16, 16, depth, stages=1)


def choose_keys(q: Tensor, keys: Tensor, weights: Tensor, begin: Tensor, end: Tensor, topk: int, out: Tensor) -> None:
    length, tile = keys.shape[-2], _tile(q)
    if length == 0:
        out.fill_(-1)
        return
    # Aligned rows, which the selection reads in whole vectors.
    stride = cdiv(length, 4) * 4
    for (own_keys,), (*chunk, chosen) in chunks((keys,), (q, weights, begin, end, out), 4 * stride, SCORE_BYTES):
        sequences, tokens = chosen.shape[:2]
        scores = q.new_empty((sequences * tokens, stride), dtype=torch.float32)
        arguments = (*chunk, own_keys, scores, tokens, length, stride, *q.shape[-2:], _GROUP, *tile[:3])
        grid = (sequences * cdiv(tokens, _GROUP) * cdiv(length, tile.rows),)
        _score_keys[grid](*arguments, **product_options(q, tile.warps, tile.stages))
        select_from_any_length(
            as_rows(scores[:, :length]), chunk[2], chunk[3], "highest", Outputs(chosen, index_fill=-1)
        )
        del arguments, scores
