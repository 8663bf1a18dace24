"""Sampling of the next token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit.ops.selection.sample import sample


class Draw(NamedTuple):
    """What TopKSampler returns when given `top_logprobs`.

    `logprobs` [...] are after temperature and filtering. The last three are the model's own, before either: the drawn
    token's [...], and its best tokens with theirs [..., top_logprobs], best first.
    """

    ids: Tensor
    logprobs: Tensor
    model_logprobs: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class TopKSampler(nn.Module):
    """Draws one id per row of logits, after temperature, top-k, top-p and min-p, in that order.

    Temperature 0 is greedy, and a `top_k` of None, 0 or -1 keeps the whole vocabulary. A tie goes to the lower id.
    -inf and NaN are never drawn; a row that holds nothing else gives id 0.
    """

    def __init__(
        self, top_k: int | None = 50, *, temperature: float = 1.0, top_p: float = 1.0, min_p: float = 0.0
    ) -> None:
        super().__init__()
        if top_k is not None:
            check.integer("top_k", top_k, low=-1)
        check.number("temperature", temperature)
        check.number("top_p", top_p, high=1.0)
        check.number("min_p", min_p, high=1.0)
        self.top_k, self.temperature, self.top_p, self.min_p = top_k, temperature, top_p, min_p

    def reset_parameters(self) -> None:
        """There are none. This lets one loop reset every module of a model."""

    def forward(
        self,
        logits: Tensor,
        *,
        generator: torch.Generator | None = None,
        top_k: int | Tensor | None = None,
        temperature: float | Tensor | None = None,
        top_p: float | Tensor | None = None,
        min_p: float | Tensor | None = None,
        seeds: Tensor | None = None,
        positions: Tensor | None = None,
        return_logprobs: bool = False,
        top_logprobs: int | None = None,
    ) -> Any:
        """int64 ids [...] from logits [..., V], and with `return_logprobs` the logarithm of the chance each had.

        A setting given here, as a number or as a tensor [...] with one per row, replaces the module's.
        A row whose own setting is out of range gets its best token, and a logarithm of NaN. With integer `seeds` and
        `positions` [...] in place of a generator, a row's draw does not depend on the other rows.
        With `top_logprobs`, even 0, the result is a `Draw`.
        """
        check.flag("return_logprobs", return_logprobs)
        per_row = top_k is not None and isinstance(top_k, Tensor)
        most: Any = self.top_k if top_k is None or per_row else top_k
        own_top_k: Any = top_k if per_row else None
        if most is not None:
            check.integer("top_k", most, low=-1)
        found = sample(
            logits,
            most if most is not None and most > 0 else None,
            own_top_k,
            self.temperature if temperature is None else temperature,
            self.top_p if top_p is None else top_p,
            self.min_p if min_p is None else min_p,
            generator,
            seeds,
            positions,
            top_logprobs,
        )
        if top_logprobs is not None:
            return Draw(*found)
        return found if return_logprobs else found[0]

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, temperature={self.temperature}, top_p={self.top_p}, min_p={self.min_p}"
