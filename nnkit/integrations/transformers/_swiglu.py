"""Whether an activation is nnkit's SwiGLU, and the shared or dense feed-forward layer that uses it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import SiLUActivation

from nnkit import ops


def activation_obstacle(activation: Any) -> str | None:
    if type(activation) in (SiLUActivation, nn.SiLU) or activation is F.silu:
        return None
    return f"the kernels' activation is SiLU, got {type(activation).__name__}"


def limit_obstacle(limit: Any) -> str | None:
    # To nnkit a limit of 0 means none, where transformers would clamp to it.
    if isinstance(limit, (int, float)) and 0 < limit < math.inf:
        return None
    return f"the kernels take a positive, finite limit, got {limit}"


def feed_forward(module: Any, x: Tensor, limit: float) -> Tensor:
    # The projections stay modules, so that adapters and quantised layers work.
    return module.down_proj(ops.silu_and_mul(torch.cat([module.gate_proj(x), module.up_proj(x)], -1), limit))
