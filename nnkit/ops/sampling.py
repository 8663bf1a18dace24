"""The draw behind TopKSampler."""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional import _sampling as eager
from nnkit.ops._kernel import floats, kernel, selector
from nnkit.ops.selection import MAX_TOPK

# The best token's mass is 2⁴⁰, and a row's total must fit in int64.
MAX_VOCABULARY = 2**22


@kernel("topk.sample", strided=("logits",))
def _sample(
    logits: Tensor,
    most: int | None,
    top_ks: Tensor | None,
    temperatures: Tensor | None,
    top_ps: Tensor | None,
    min_ps: Tensor | None,
    temperature: float,
    top_p: float,
    min_p: float,
    seeds: Tensor,
    positions: Tensor | None,
    narrow_first: bool,
) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64), floats(logits, *logits.shape[:-1])


_select = selector("sample", _sample)


def sample(
    logits: Tensor,
    most: int | None,
    top_k: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`nnkit.functional._sampling.sample`, without a sort."""
    arguments = (logits, most, top_k, temperature, top_p, min_p, generator, seeds, positions)
    eager.check_sample(*arguments)
    vocabulary = logits.shape[-1]
    limit = f"the kernels take vocabularies of up to {MAX_VOCABULARY}" if vocabulary > MAX_VOCABULARY else None
    backend = _select(logits, limit=limit)
    if backend == "eager":
        return eager.sample(*arguments)
    settings = (temperature, top_p, min_p)
    per_row = [setting.detach() if isinstance(setting, Tensor) else None for setting in settings]
    shared = [0.0 if isinstance(setting, Tensor) else min(float(setting), eager.HOTTEST) for setting in settings]
    seeds = eager.random_bits(logits, generator) if seeds is None else seeds
    narrow_first = most is not None and most <= MAX_TOPK and most < vocabulary
    rest: list[Any] = [*per_row, *shared, seeds, positions, narrow_first]
    return _sample(backend, logits.detach(), most, top_k, *rest)
