"""A decoder layer whose residual is mHC's streams, with or without an Engram ahead of it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from nnkit import ops
from nnkit.integrations.transformers._mhc import as_keywords, layer_defaults
from nnkit.integrations.transformers._retrofit.layouts import ATTENTIONS
from nnkit.integrations.transformers._retrofit.mixin import Mixin
from nnkit.integrations.transformers._retrofit.norms import run_norm


class Pass(NamedTuple):
    """What a forward pass tells its layers. It goes as a keyword, so checkpointing replays a layer with its own."""

    depth: int
    # Engram's rows by layer, and the tokens that are not padding.
    rows: dict[int, Tensor]
    real: Tensor | None


def run_branch(x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
    """Every block's sublayer. The norms, the attention and the MLP stay the layer's children, under their own keys."""
    return branch(x)


class DecoderLayer(Mixin):
    """The first layer widens x into the streams, and the last returns their mean."""

    _defaults: dict[str, Any]
    _branches: list[list[str]]
    # The children whose class was like Llama's RMSNorm.
    _norms: dict[str, type]
    _index: int
    _streams: int | None
    mhc: Any
    engram: Any

    @staticmethod
    def _attributes(original: Any) -> dict[str, Any]:
        return {"_defaults": layer_defaults(original)}

    def forward(self, hidden_states: Tensor, *args: Any, retrofit: Pass | None = None, **kwargs: Any) -> Tensor:
        if retrofit is None:
            raise ValueError("retrofit: expected a call from the layer's model, which prepares this keyword, got None")
        x, arguments = hidden_states, as_keywords(self._defaults, args, kwargs)
        branches = [functools.partial(self._run, names, arguments) for names in self._branches]
        if self._streams is None:
            x = self._remember(x.unsqueeze(-2), retrofit).squeeze(-2)
            for branch in branches:
                x = x + branch(x)
            return x
        if x.ndim == 3:
            x = ops.mhc_expand(x, self._streams)
        x = self.mhc(self._remember(x, retrofit), [{"branch": branch} for branch in branches])
        # The mean of equal streams is that stream. MHCHead would rescale it.
        return x.mean(-2) if self._index + 1 == retrofit.depth else x

    def _remember(self, x: Tensor, retrofit: Pass) -> Tensor:
        return x if self.engram is None else self.engram(x, retrofit.rows[self._index], mask=retrofit.real)

    def _run(self, names: list[str], arguments: dict[str, Any], x: Tensor) -> Tensor:
        for name in names:
            if name in self._norms:
                x = run_norm(getattr(self, name), self._norms[name], x)
                continue
            output = getattr(self, name)(x, **arguments if name in ATTENTIONS else {})
            # An attention also returns its weights, and some MoEs their scores.
            x = output[0] if isinstance(output, tuple) else output
        return x
