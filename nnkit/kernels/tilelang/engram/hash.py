"""Engram's hash, to rows [L, T, (N − 1)·H]. A team takes a token, and its threads the heads."""

from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, reads, whole
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled

# In a history, a position that no n-gram reaches past.
_DEAD = -1


def _long(value: Expr) -> Expr:
    return T.cast(value, "int64")


@T.macro
def _write_rows(
    team: Team,
    window: Local,
    multipliers: Row,
    sizes: Row,
    offsets: Row,
    out: Row,
    tokens: Expr,
    layers: Expr,
    heads: int,
) -> None:
    ngram = int(window.shape[0])
    columns = (ngram - 1) * heads
    for layer in T.serial(T.cast(layers, "int32")):
        # Stored signed: TileLang takes a cast from unsigned to be positive, and would drop the test of `rest` below.
        mixed = filled(1, T.int64(0), "int64")
        for back in T.unroll(ngram):
            # Unsigned, because a signed product may not overflow in C++.
            product = T.cast(window[back], "uint64") * T.cast(multipliers[layer * ngram + back], "uint64")
            mixed[0] = mixed[0] ^ _long(product)
            if back > 0:
                for head in team.columns(heads):
                    column = (back - 1) * heads + head
                    size = T.max(_long(sizes[layer * columns + column]), 1)
                    rest = T.truncmod(mixed[0], size)
                    row = T.Select(rest < 0, rest + size, rest) + _long(offsets[layer * columns + column])
                    out[(_long(layer) * tokens + team.row) * columns + column] = row


@T.macro
def _hash_ngrams(team: Team, ids: Row, ngram: int, **tables: Any) -> None:
    window = T.alloc_local((ngram,), "int64")
    for back in T.unroll(ngram):
        window[back] = _long(ids[back])
    _write_rows(team, window, **tables)


@T.macro
def _hash_sequences(
    team: Team,
    own_id: Row,
    ids: Row,
    token_map: Row | None,
    mask: Row | None,
    documents: Row | None,
    history: Row | None,
    last_document: Row | None,
    next_history: Row | None,
    length: Expr,
    vocab_size: Expr,
    pad_id: Expr,
    ngram: int,
    **tables: Any,
) -> None:
    window, found = T.alloc_local((ngram,), "int64"), filled(1, T.int64(0), "int64")
    same_document, reached = filled(1, 1, "int32"), filled(1, 1, "int32")
    sequence, position = T.truncdiv(team.row, length), T.truncmod(team.row, length)
    for back in T.unroll(ngram):
        found[0] = T.int64(_DEAD)
        if back <= position:
            # An id out of range has been reported, and must only not be followed.
            found[0] = T.min(T.max(_long(ids[team.row - back]), 0), vocab_size - 1)
            if mask is not None and mask[team.row - back] == 0:
                found[0] = T.int64(_DEAD)
            if documents is not None and documents[team.row - back] != documents[team.row]:
                same_document[0] = 0
        elif history is not None:
            found[0] = history[(sequence + 1) * (ngram - 1) + position - back]
            before = T.int64(0) if last_document is None else last_document[sequence]
            if documents is not None and before != _long(documents[team.row]):
                same_document[0] = 0
        if same_document[0] == 0:
            found[0] = T.int64(_DEAD)
        if next_history is not None and back < ngram - 1 and position == length - 1 and team.lane == 0:
            next_history[(sequence + 1) * (ngram - 1) - 1 - back] = found[0]
        if found[0] == _DEAD:
            reached[0] = 0
        window[back] = T.Select(reached[0] != 0, found[0], pad_id)
        if token_map is not None:
            window[back] = token_map[T.min(T.max(window[back], 0), vocab_size - 1)]
    _write_rows(team, window, **tables)


def _run(body: Any, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor, out: Tensor, **arguments: Any) -> None:
    (layers, ngram), tokens, heads = multipliers.shape, out.shape[1:-1].numel(), vocab_sizes.shape[-1]
    tables = whole(multipliers=multipliers, sizes=vocab_sizes, offsets=offsets, out=out)
    counts = {"tokens": Number(tokens), "layers": Number(layers), "ngram": ngram, "heads": heads}
    run(body, tokens, Split(heads), **arguments, **tables, **counts)


def hash_ngrams(ids: Tensor, multipliers: Tensor, vocab_sizes: Tensor, offsets: Tensor, out: Tensor) -> None:
    _run(_hash_ngrams, multipliers, vocab_sizes, offsets, out, **reads(ids=ids))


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
    if history is not None and ids.shape[-1] == 0:
        next_history.copy_(history)
    operands = whole(ids=ids, token_map=token_map, mask=mask, documents=document_ids, history=history)
    operands |= whole(last_document=last_document, next_history=None if history is None else next_history)
    numbers = {"length": Number(ids.shape[-1]), "vocab_size": Number(vocab_size), "pad_id": Number(pad_id)}
    _run(_hash_sequences, multipliers, vocab_sizes, offsets, out, **reads(own_id=ids), **operands, **numbers)
