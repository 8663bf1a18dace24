"""Which positions each token of engram_conv sees.

`links` [T] has bit 0 set unless the token is masked. For k from 1 to 3, bit k says that the position k dilations
back is in this piece and in the token's document, and bit 3 + k that it is in the history and in that document.
"""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import FUSING, cdiv

# The smallest `links` of a token that sees the history.
SEES_HISTORY = tl.constexpr(16)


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
def _conv_links(
    mask_ptr: tl.tensor,
    documents_ptr: tl.tensor,
    last_document_ptr: tl.tensor,
    links_ptr: tl.tensor,
    tokens: int,
    length: int,
    DILATION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tile_rows(tl.program_id(0), ROWS)
    live, sequence = token < tokens, token // length
    position = token - sequence * length
    age = document_age(documents_ptr, last_document_ptr, sequence, position, length, live, 3 * DILATION)
    links = 1 if mask_ptr is None else (tl.load(mask_ptr + token, live, other=0) != 0).to(tl.int32)
    for back in tl.static_range(1, 4):
        links += tl.where(age >= back * DILATION, tl.where(position >= back * DILATION, 1 << back, 8 << back), 0)
    tl.store(links_ptr + token, links, live)


def conv_links(mask: Tensor | None, documents: tuple[Tensor | None, ...], dilation: int, links: Tensor) -> None:
    """`documents` are the document ids and the last document."""
    tokens, rows = links.numel(), 64
    _conv_links[(cdiv(tokens, rows),)](mask, *documents, links, tokens, links.shape[-1], dilation, rows, **FUSING)
