"""engram_conv's first pass: everything that is one number per token and stream.

wᵢ = gᵢ·v, so RMSNorm(wᵢ) = sᵢ·v·norm_weightᵢ with sᵢ = gᵢ·rᵢ and rᵢ = (gᵢ²·mean(v²) + eps)^-½.
`norms` [T, n, 2] holds sᵢ, which is 0 for a masked token, and ∂log sᵢ/∂log gᵢ = eps·rᵢ².

`links` [T] has bit 0 set unless the token is masked. For k from 1 to 3, bit k says that the position k dilations
back is in this piece and in the token's document, and bit 3 + k that it is in the history and in that document.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import cdiv, power_of_two, row_tile


@triton.jit
def document_age(
    documents_ptr: tl.tensor,
    last_document_ptr: tl.tensor,
    sequence: tl.tensor,
    position: tl.tensor,
    length: int,
    live: tl.tensor,
    REACH: tl.constexpr,
) -> tl.tensor:
    """How many positions before each token [ROWS, 1] share its document, up to REACH. The history's count."""
    age = tl.full(position.shape, REACH, tl.int32)
    if documents_ptr is not None:
        own_ptr = documents_ptr + sequence * length + position
        own = tl.load(own_ptr, live, other=0).to(tl.int64)
        before = own
        if last_document_ptr is not None:
            before = tl.load(last_document_ptr + sequence, live, other=0)
        for start in range(0, REACH, 16):
            distance = start + 1 + tl.arange(0, 16)[None, :]
            inside = distance <= position
            earlier = tl.where(inside, tl.load(own_ptr - distance, live & inside, other=0).to(tl.int64), before)
            age = tl.minimum(age, tl.min(tl.where(earlier == own, REACH, distance - 1), 1, keep_dims=True))
    return age


@jit_kernel(do_not_specialize=["tokens", "length"])
def _conv_statistics(
    kv_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    documents_ptr: tl.tensor,
    last_document_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    links_ptr: tl.tensor,
    tokens: int,
    length: int,
    eps: float,
    DILATION: tl.constexpr,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, stream = tile_rows(tl.program_id(0), ROWS), tl.arange(0, PADDED_STREAMS)[None, :]
    live, row = token < tokens, token * STREAMS + stream
    gate = load(stats_ptr + row * 4 + 1, live & (stream < STREAMS))
    unmasked = live
    if mask_ptr is not None:
        unmasked = tl.load(mask_ptr + token, live, other=0) != 0
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        value = load(kv_ptr + (token * (STREAMS + 1) + STREAMS) * WIDTH + column, live & (column < WIDTH))
        squares += value * value
    mean_square = tl.where(unmasked, tl.sum(squares, 1, keep_dims=True) * (1 / WIDTH), 0.0)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(gate * gate * mean_square + eps))
    tl.store(norms_ptr + row * 2, gate * rstd, live & (stream < STREAMS))
    tl.store(norms_ptr + row * 2 + 1, eps * rstd * rstd, live & (stream < STREAMS))

    sequence = token // length
    position = token - sequence * length
    age = document_age(documents_ptr, last_document_ptr, sequence, position, length, live, 3 * DILATION)
    links = unmasked.to(tl.int32)
    for back in tl.static_range(1, 4):
        links += tl.where(age >= back * DILATION, tl.where(position >= back * DILATION, 1 << back, 8 << back), 0)
    tl.store(links_ptr + token, links, live)


def conv_statistics(
    kv: Tensor, context: tuple[Any, ...], stats: Tensor, norms: Tensor, links: Tensor, dilation: int, norm_eps: float
) -> None:
    """`context` is the mask, the document ids and the last document."""
    (length, streams, _), tokens = norms.shape[-3:], links.numel()
    tile = row_tile(width := kv.shape[-1] // (streams + 1), 4096, 4096, 2)
    _conv_statistics[(cdiv(tokens, tile.rows),)](
        *(kv, *context, stats, norms, links, tokens, length, norm_eps),
        *(dilation, streams, power_of_two(streams), width),
        **tile.options(),
    )
