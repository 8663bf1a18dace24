"""The draw behind TopKSampler, without a sort."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional.selection import sample as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel
from nnkit.ops.selection.topk import MAX_TOPK

# The best token's mass is 2⁴⁰, and a row's total must fit in int64.
MAX_VOCABULARY = 2**22
_NOT_WANTED: list[Any] = [None] * 3


@kernel(strided=("logits",), mutates=("own_logprobs", "top_ids", "top_logprobs"))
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
) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64), floats(logits, *logits.shape[:-1])


def _limit(logits: Tensor, *rest: Any) -> str | None:
    if (rest[-1] or 0) > MAX_TOPK:
        return f"the kernels take top_logprobs of up to {MAX_TOPK}"
    return f"the kernels take vocabularies of up to {MAX_VOCABULARY}" if logits.shape[-1] > MAX_VOCABULARY else None


@op(eager.sample, eager.check_sample, limit=_limit, any_dtype=("temperature", "top_p", "min_p"))
def sample(backend: str, logits: Tensor, most: int | None, top_k: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    temperature, top_p, min_p, generator, seeds, positions, top_n = rest
    per_row: list[Any] = [None, None, None]
    shared: list[Any] = [temperature, top_p, min_p]
    for at, setting in enumerate(shared):
        if type(setting) is not float:
            per_row[at], shared[at] = (setting, 0.0) if isinstance(setting, Tensor) else (None, float(setting))
    shared[0] = min(shared[0], eager.HOTTEST)
    seeds = eager.random_bits(logits, generator) if seeds is None else seeds
    *rows, vocabulary = logits.shape
    most = vocabulary if most is None or most >= vocabulary else most
    request: list[Any] = [*per_row, *shared, seeds, positions, most < vocabulary and most <= MAX_TOPK]
    if top_n is None:
        return sample_forward(backend, logits, most, top_k, *request, *_NOT_WANTED)
    top_ids = logits.new_empty((*rows, top_n), dtype=torch.int64)
    own: list[Any] = [floats(logits, *rows), top_ids, floats(logits, *rows, top_n)]
    return *sample_forward(backend, logits, most, top_k, *request, *own), *own
