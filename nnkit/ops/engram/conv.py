"""Engram's gate with the short convolution, one pass in each direction. It is not public."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.engram import conv as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import limit_of_streams


@kernel()
def conv_forward(
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    dilation: int,
    clamp_value: float,
    eps: float,
    mask: Tensor | None,
    document_ids: Tensor | None,
    history: Tensor | None,
    last_document: Tensor | None,
    norm_eps: float,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, the next history, and what backward needs. A history that is not wanted is an empty vector.

    `past` is a copy of this history, which the caller overwrites before backward. `stats` [..., n, 8] are the
    gate's and the norm's. `links` [...] says which positions each token sees.
    """
    next_history = floats(x, 0) if history is None else like(history)
    past, rows = like(next_history) if save else floats(x, 0), x.shape[:-1]
    return like(x), next_history, past, floats(x, *rows, 8), x.new_empty(rows[:-1], dtype=torch.int32)


@kernel("conv_backward")
def conv_backward(
    grad: Tensor,
    x: Tensor,
    kv: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    norm_weight: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    past: Tensor,
    stats: Tensor,
    links: Tensor,
    dilation: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return like(x), like(kv), like(weight_hidden), like(weight_embed), like(norm_weight), like(weight)


_tracked = differentiable(
    conv_forward,
    conv_backward,
    wrt=["x", "kv", "weight_hidden", "weight_embed", "norm_weight", "weight"],
    returns=["out", "next_history"],
    keeps=["past", "stats", "links"],
)


@op(eager.engram_conv, eager.check_engram_conv, limit=limit_of_streams, definition_on=("tilelang",))
def engram_conv(backend: str, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    out, next_history = _tracked(backend, *arguments)
    return out, next_history.detach() if next_history.ndim > 1 else None
