"""Sampling of the next token."""

import math

import torch
from torch import Tensor, nn

from nnkit.functional import _checks as check
from nnkit.functional._precision import compute_dtype
from nnkit.functional._sampling import candidates, draw
from nnkit.functional._values import require


class TopKSampler(nn.Module):
    """Draws one id per row of logits, after temperature, top-k, top-p and min-p, in that order.

    Temperature 0 is greedy, and `top_k=None` keeps the whole vocabulary. A tie goes to the lower id.
    -inf and NaN are never drawn; a row that holds nothing else gives id 0.
    """

    def __init__(
        self, top_k: int | None = 50, *, temperature: float = 1.0, top_p: float = 1.0, min_p: float = 0.0
    ) -> None:
        super().__init__()
        if top_k is not None:
            check.integer("top_k", top_k)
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
    ) -> Tensor:
        """int64 ids [...] from logits [..., V].

        A setting given here, as a number or as a tensor [...] with one per row, replaces the module's.
        A tensor `top_k` may not exceed the module's.
        """
        check.tensor("logits", logits, (..., "vocabulary"))
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator: expected a torch.Generator, got {type(generator).__name__}")
        if generator is not None and generator.device.type != logits.device.type:
            raise ValueError(f"generator: expected one on {logits.device}, got one on {generator.device}")
        ids, mass = candidates(
            logits,
            *self._candidate_counts(top_k, logits),
            _per_row("temperature", self.temperature if temperature is None else temperature, logits, math.inf),
            _per_row("top_p", self.top_p if top_p is None else top_p, logits, 1.0),
            _per_row("min_p", self.min_p if min_p is None else min_p, logits, 1.0),
        )
        return draw(ids, mass, generator)

    def _candidate_counts(self, top_k: int | Tensor | None, logits: Tensor) -> tuple[int, Tensor]:
        """The most candidates that any row has, and each row's number."""
        if isinstance(top_k, Tensor):
            check.tensor("top_k", top_k, logits.shape[:-1], dtypes=check.INDICES, device=logits.device)
            require(top_k >= 1, "top_k: expected at least 1")
            if self.top_k is not None:
                require(top_k <= self.top_k, "top_k: expected at most the module's top_k")
            return min(self.top_k or logits.shape[-1], logits.shape[-1]), top_k.unsqueeze(-1)
        if top_k is not None:
            check.integer("top_k", top_k)
        count = min(top_k or self.top_k or logits.shape[-1], logits.shape[-1])
        return count, torch.full((1,), count, device=logits.device)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, temperature={self.temperature}, top_p={self.top_p}, min_p={self.min_p}"


def _per_row(name: str, setting: float | Tensor, logits: Tensor, high: float) -> Tensor:
    dtype = compute_dtype(logits)
    if not isinstance(setting, Tensor):
        check.number(name, setting, high=high)
        return logits.new_full((1,), setting, dtype=dtype)
    check.tensor(name, setting, logits.shape[:-1], device=logits.device)
    expected = "finite numbers of at least 0" if high == math.inf else "numbers from 0 to 1"
    require(setting.isfinite() & (setting >= 0) & (setting <= high), f"{name}: expected {expected}")
    return setting.detach().to(dtype).unsqueeze(-1)
