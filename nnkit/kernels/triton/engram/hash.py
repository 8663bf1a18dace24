"""engram_hash for all layers in one launch, and engram_rows, which first gathers each token's n-gram.

The grid is (tiles of tokens, layers).
"""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import ASSERTING, Tile, cdiv, power_of_two

_DEAD = tl.constexpr(-1)


@triton.jit
def _store_rows(
    window: tl.tuple,
    constants: tl.tuple,
    out_ptr: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Hash `window`, the int64 ids [ROWS, 1] from the token backwards, for this program's layer."""
    multipliers_ptr, sizes_ptr, offsets_ptr = constants
    ORDERS: tl.constexpr = len(window) - 1
    layer = tl.program_id(1)
    out = out_ptr + (layer.to(tl.int64) * tokens + token) * (ORDERS * HEADS)
    mixed = window[0] * tl.load(multipliers_ptr + layer * len(window))
    valid = tl.full((1, COLUMNS), True, tl.int1)
    for order in tl.static_range(ORDERS):
        mixed ^= window[order + 1] * tl.load(multipliers_ptr + layer * len(window) + order + 1)
        for start in range(0, HEADS, COLUMNS):
            head = start + tl.arange(0, COLUMNS)[None, :]
            column = (layer * ORDERS + order) * HEADS + head
            size = tl.load(sizes_ptr + column, head < HEADS, other=1).to(tl.int64)
            offset = tl.load(offsets_ptr + column, head < HEADS, other=0).to(tl.int64)
            valid &= (size > 0) & (offset >= 0) & (offset <= 2**31 - size)
            # Triton's remainder takes the dividend's sign.
            remainder = mixed % tl.maximum(size, 1)
            row = remainder + tl.where(remainder < 0, size, 0) + offset
            tl.store(out + order * HEADS + head, row.to(tl.int32), live & (head < HEADS))
    tl.device_assert(valid, "vocab_sizes, offsets: expected positive sizes and every column's rows in [0, 2^31)")


@jit_kernel(do_not_specialize=["tokens"])
def _hash(
    ids_ptr: tl.tensor,
    constants: tl.tuple,
    out_ptr: tl.tensor,
    tokens: int,
    NGRAM: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tile_rows(tl.program_id(0), ROWS)
    window = ()
    for back in tl.static_range(NGRAM):
        window += (tl.load(ids_ptr + token * NGRAM + back, token < tokens, other=0).to(tl.int64),)
    _store_rows(window, constants, out_ptr, token, token < tokens, tokens, HEADS, COLUMNS)


@jit_kernel(do_not_specialize=["tokens", "length", "tiles", "vocab_size", "pad_id"])
def _rows(
    ids_ptr: tl.tensor,
    constants: tl.tuple,
    token_map_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    documents_ptr: tl.tensor,
    history_ptr: tl.tensor,
    last_document_ptr: tl.tensor,
    out_ptr: tl.tensor,
    next_history_ptr: tl.tensor,
    tokens: int,
    length: int,
    tiles: int,
    vocab_size: int,
    pad_id: int,
    NGRAM: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, position = (tl.program_id(0) // tiles).to(tl.int64), tile_rows(tl.program_id(0) % tiles, ROWS)
    token, live = sequence * length + position, position < length
    if documents_ptr is not None:
        document = tl.load(documents_ptr + token, live, other=0).to(tl.int64)
        last_document = 0 if last_document_ptr is None else tl.load(last_document_ptr + sequence)

    window, in_document, unbroken = (), live, live
    valid = tl.full((ROWS, 1), True, tl.int1)
    for back in tl.static_range(NGRAM):
        inside = live & (position >= back)
        present = inside
        if mask_ptr is not None:
            present &= tl.load(mask_ptr + token - back, inside, other=0) != 0
        raw = tl.where(present, tl.load(ids_ptr + token - back, inside, other=0).to(tl.int64), _DEAD)
        if history_ptr is not None:
            remembered = history_ptr + (sequence + 1) * (NGRAM - 1) + position - back
            raw = tl.where(inside, raw, tl.load(remembered, live & (position < back), other=_DEAD))
        known = (raw >= 0) & (raw < vocab_size)
        valid &= known | ((raw == _DEAD) & ~present)
        if documents_ptr is not None:
            earlier = tl.load(documents_ptr + token - back, inside, other=0).to(tl.int64)
            in_document &= tl.where(inside, earlier, last_document) == document
        if history_ptr is not None and back < NGRAM - 1:
            # The sequence's last token has the next history in its window.
            is_last = tl.where(tl.program_id(1) == 0, position == length - 1, False)
            kept = next_history_ptr + (sequence + 1) * (NGRAM - 1) - 1 - back + tl.zeros_like(position)
            tl.store(kept, tl.where(in_document, raw, _DEAD), is_last)
        unbroken &= in_document & known
        member = tl.where(unbroken, raw, pad_id)
        if token_map_ptr is not None:
            member = tl.load(token_map_ptr + member)
        window += (member,)
    _store_rows(window, constants, out_ptr, token, live, tokens, HEADS, COLUMNS)
    tl.device_assert(valid, "input_ids: expected ids from 0 to vocab_size - 1")


def _tile(heads: int) -> Tile:
    # One remainder a thread and order: each is a long chain of dependent instructions.
    columns = min(power_of_two(heads), 32)
    return Tile(128 // columns, columns, 4)


def hash_ngrams(ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor, out: Tensor) -> None:
    (layers, ngram), heads, tokens = multipliers.shape, vocab_sizes.shape[2], ids.shape[:-1].numel()
    tile = _tile(heads)
    _hash[(cdiv(tokens, tile.rows), layers)](
        ids, (multipliers, vocab_sizes, offsets), out, tokens, ngram, heads, **tile.options(), **ASSERTING
    )


def hash_sequences(
    ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    vocab_size: int,
    pad_id: int,
    token_map: Tensor | None,
    mask: Tensor | None,
    document_ids: Tensor | None,
    history: Tensor | None,
    last_document: Tensor | None,
    out: Tensor,
    next_history: Tensor,
) -> None:
    (layers, ngram), heads, length = multipliers.shape, vocab_sizes.shape[2], ids.shape[-1]
    if history is not None and length == 0:
        next_history.copy_(history)
    tile = _tile(heads)
    tiles = cdiv(length, tile.rows)
    _rows[(ids.shape[:-1].numel() * tiles, layers)](
        *(ids, (multipliers, vocab_sizes, offsets), token_map, mask, document_ids, history, last_document),
        *(out, next_history, ids.numel(), length, tiles, vocab_size, pad_id, ngram, heads),
        **tile.options(),
        **ASSERTING,
    )
