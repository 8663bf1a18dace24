"""sparse_attention. Besides its inputs and its output, backward keeps one number for each head."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable
from nnkit._precision import as_operands
from nnkit.functional.attention import sparse_attention as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import head_limit

MAX_KEY_ONLY = 64


def _product_flops(q: Tensor, kv: Tensor, sinks: Tensor, indices: Tensor, ranges: Tensor, max_range: int) -> int:
    """Of one product for one channel, were every slot filled."""
    return 2 * q.shape[:-1].numel() * (indices.shape[-1] + ranges.shape[-2] * max_range)


def _forward_flops(*arguments: Any) -> int:
    return _product_flops(*arguments[:6]) * (arguments[0].shape[-1] + arguments[-1])


def _backward_flops(grad: Tensor, *arguments: Any) -> int:
    return _product_flops(*arguments[:6]) * (3 * arguments[0].shape[-1] + 2 * grad.shape[-1])


def _require_valid_ranges(q: Tensor, kv: Tensor, sinks: Tensor, indices: Tensor, *rest: Any) -> None:
    eager.require_valid_ranges(rest[0], rest[1], kv.shape[-2])


@kernel(asserts=_require_valid_ranges, flops=_forward_flops)
def attend_forward(
    q: Tensor, kv: Tensor, sinks: Tensor, indices: Tensor, ranges: Tensor, max_range: int, scale: float, value_dim: int
) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], value_dim)), floats(q, *q.shape[:-1])


@kernel("sparse_attention_backward", flops=_backward_flops)
def attend_backward(
    grad: Tensor,
    q: Tensor,
    kv: Tensor,
    sinks: Tensor,
    indices: Tensor,
    ranges: Tensor,
    max_range: int,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return like(q), like(kv), like(sinks)


_attend = differentiable(attend_forward, attend_backward, wrt=["q", "kv", "sinks"], returns=["out", "lse"])


def _limit(q: Tensor, *arguments: Any) -> str | None:
    value_dim = arguments[-2] or q.shape[-1]
    if (key_only := q.shape[-1] - value_dim) > MAX_KEY_ONLY:
        return f"the kernels take up to {MAX_KEY_ONLY} channels past value_dim, got {key_only}"
    return head_limit(value_dim)


@op(eager.sparse_attention, eager.check_sparse_attention, limit=_limit, definition_on=("tilelang",))
def sparse_attention(
    backend: str, q: Tensor, kv: Tensor, indices: Tensor | None, sinks: Tensor | None, *rest: Any
) -> Tensor | tuple[Tensor, Tensor]:
    ranges, max_range, scale, value_dim, return_lse = rest
    # What this accepts depends on autocast, which is no part of a signature.
    kv, q = as_operands("kv", kv, q)
    *tokens, heads, width = q.shape
    if ranges is None:
        ranges, max_range = q.new_empty((*tokens, 0, 2), dtype=torch.int32), 0
    elif ranges.dtype != torch.int32:
        # A wrong bound must not wrap around to a right one.
        ranges = ranges.clamp(-1, kv.shape[-2] + 1).int()
    indices = q.new_empty((*tokens, 0), dtype=torch.int32) if indices is None else indices
    sinks = q.new_full((heads,), -torch.inf, dtype=torch.float32) if sinks is None else sinks
    settings = (min(max_range, kv.shape[-2]), scale or width**-0.5, value_dim or width)
    out, lse = _attend(backend, q, kv, sinks, indices, ranges, *settings)
    return (out, lse.detach()) if return_lse else out
