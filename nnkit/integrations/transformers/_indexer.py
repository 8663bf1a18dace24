"""An indexer's top-k on `nnkit.ops.topk`.

transformers selects in the middle of a long forward, which differs between models and versions. So that forward
runs as it is, and only its call of `Tensor.topk` is diverted.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnkit import ops
from nnkit.integrations.transformers._part import Part


class _Selection(NamedTuple):
    values: Tensor
    indices: Tensor


def _select(scores: Tensor, k: int) -> _Selection:
    """`scores.topk(k)`, in no order: the indices only make a mask. The indexer itself turns -inf picks into -1."""
    if k == scores.shape[-1] or k == 0:
        # Until a sequence outgrows the budget there is no choice, and each length would be another k.
        return _Selection(scores[..., :k], torch.arange(k, device=scores.device).repeat(*scores.shape[:-1], 1))
    # As in torch.topk, a NaN wins. Aborting would end a run whose gradient scaler expects to skip the step.
    values, indices = ops.topk(scores.nan_to_num(math.inf, math.inf, -math.inf), k, abort_when_nan_found=False)
    assert values is not None
    return _Selection(values, indices)


class _DivertTopk(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.topk and len(args) == 2 and kwargs == {"dim": -1}:
            return _select(*args)
        return func(*args, **(kwargs or {}))


class Indexer(Part):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        # Under a mode, torch.compile cannot trace all that indexers call, such as `Tensor.unflatten`.
        with contextlib.nullcontext() if torch.compiler.is_compiling() else _DivertTopk():
            return super().forward(*args, **kwargs)  # type: ignore[misc]
