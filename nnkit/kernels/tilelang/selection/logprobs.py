"""The model's own log-probabilities, of the drawn token and of the best ones."""

from typing import Any

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, reads, whole, writes
from nnkit.kernels.tilelang.selection.sums import sum_before
from nnkit.kernels.tilelang.selection.tokens import WHOLE_PROGRAM, Tokens, one
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled


@T.macro
def _list_kept(tokens: Tokens, first: Expr, listed_ids: Row, listed_logits: Row) -> None:
    """Writes the kept tokens from `first` on, in no order, for all the team to read."""
    slot = filled(1, 0, "int32")
    for token in tokens.own(0, tokens.count):
        slot[0] += T.Select(tokens.is_kept(tokens.logit(token), token), 1, 0)
    slot[0] = sum_before(tokens.team, slot[0])
    for token in tokens.own(0, tokens.count):
        logit = tokens.logit(token)
        if tokens.is_kept(logit, token):
            listed_ids[first + slot[0]], listed_logits[first + slot[0]] = token, logit
            slot[0] += 1
    if tokens.team.lanes > 1:
        T.sync_threads()


@T.macro
def _model_logprobs(
    team: Team,
    logits: Row,
    vocabulary: Expr,
    drawn: Row,
    logprob: Row,
    listed_ids: Row | None,
    listed_logits: Row,
    top_ids: Row,
    top_logprobs: Row,
    count: Expr,
) -> None:
    tokens = Tokens(team, logits, vocabulary)
    total = tokens.total(tokens.mass())
    if team.lane == 0:
        logprob[0] = tokens.logprob(tokens.logit(drawn[0]), total)
    if listed_ids is not None:
        first, slots = team.row * count, T.cast(count, "int32")
        tokens.keep_best(one, T.cast(slots, "int64"))
        _list_kept(tokens, first, listed_ids, listed_logits)
        for slot in tokens.own(0, slots):
            token, logit, rank = listed_ids[first + slot], listed_logits[first + slot], filled(1, 0, "int32")
            for other in T.serial(slots):
                rival = listed_logits[first + other]
                if rival > logit or (rival == logit and listed_ids[first + other] < token):
                    rank[0] += 1
            top_ids[first + rank[0]] = T.Select(logit > -T.infinity("float32"), token, 0)
            top_logprobs[first + rank[0]] = tokens.logprob(logit, total)


def model_logprobs(rows: dict[str, Any], ids: Tensor, logprobs: Tensor, top_ids: Tensor, top_logprobs: Tensor) -> None:
    count = top_ids.shape[-1]
    best = whole(listed_ids=top_ids.new_empty(top_ids.shape, dtype=torch.int32), top_ids=top_ids)
    best |= whole(listed_logits=top_logprobs.new_empty(top_ids.shape), top_logprobs=top_logprobs)
    operands = reads(drawn=ids) | writes(logprob=logprobs) | (best if count else dict.fromkeys(best))
    run(_model_logprobs, ids.numel(), WHOLE_PROGRAM, **rows, **operands, count=Number(count))
