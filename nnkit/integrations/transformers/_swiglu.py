"""Whether an activation is nnkit's SwiGLU, and the shared or dense feed-forward layer that uses it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import SiLUActivation

from nnkit import ops
from nnkit.integrations.transformers._part import Part


def why_not_activation(activation: Any) -> str | None:
    if type(activation) in (SiLUActivation, nn.SiLU) or activation is F.silu:
        return None
    return f"the kernels' activation is SiLU, got {type(activation).__name__}"


def why_not_limit(limit: Any) -> str | None:
    # To nnkit a limit of 0 means none, where transformers would clamp to it.
    if isinstance(limit, (int, float)) and 0 < limit < math.inf:
        return None
    return f"the kernels take a positive, finite limit, got {limit}"


class MLP(Part):
    # The attribute in which the original keeps its limit.
    _limit_name: str

    @classmethod
    def _why_not(cls, module: Any) -> str | None:
        return why_not_activation(module.act_fn) or why_not_limit(getattr(module, cls._limit_name))

    def forward(self: Any, x: Tensor) -> Tensor:
        # The projections stay modules, so that adapters and quantised layers work.
        gate_up = torch.cat([self.gate_proj(x), self.up_proj(x)], -1)
        return self.down_proj(ops.silu_and_mul(gate_up, getattr(self, self._limit_name)))
