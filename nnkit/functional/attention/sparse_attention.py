"""Attention in which each token has its own list of keys, and each key is also the value."""

import math

import torch
from einops import einsum
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import as_operands, compute_dtype, no_autocast
from nnkit.functional.attention.keys import check_indices, check_queries_and_keys, rows_at

MAX_RANGES = 2


def check_sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    sinks: Tensor | None,
    ranges: Tensor | None,
    max_range: int | None,
    scale: float | None,
    value_dim: int | None,
    return_lse: bool,
) -> None:
    check_queries_and_keys(q, "kv", kv)
    if indices is not None:
        check_indices(indices, q)
    if sinks is not None:
        check.tensor("sinks", sinks, q.shape[-2:-1], device=q.device)
    if ranges is not None:
        check.tensor("ranges", ranges, (*q.shape[:-2], "ranges?", 2), dtypes=check.INDICES, device=q.device)
        if ranges.shape[-2] > MAX_RANGES:
            raise ValueError(f"ranges: expected at most {MAX_RANGES} for a token, got shape {list(ranges.shape)}")
        if max_range is None:
            raise TypeError("max_range: expected the most keys that one of the ranges may have, got None")
    elif indices is None:
        raise TypeError("indices: expected a tensor where there are no ranges, got None")
    if max_range is not None:
        check.integer("max_range", max_range, low=0)
    if scale is not None:
        check.number("scale", scale, open_low=True)
    if value_dim is not None:
        check.integer("value_dim", value_dim, high=q.shape[-1])
    check.flag("return_lse", return_lse)


def require_valid_ranges(ranges: Tensor, max_range: int, length: int) -> None:
    begin, end = ranges.unbind(-1)
    fits = (begin >= 0) & (begin <= end) & (end <= length) & (end - begin <= max_range)
    check.require(fits, "ranges: expected 0 ≤ begin ≤ end ≤ the number of keys, and end - begin ≤ max_range")
    growth = end[..., 1:, :] - end[..., :-1, :]
    check.require((growth == 0) | (growth == 1), "ranges: expected each end to grow by 0 or 1 from token to token")


def _as_indices(ranges: Tensor, max_range: int, length: int) -> Tensor:
    require_valid_ranges(ranges, max_range, length)
    keys = ranges[..., :1] + torch.arange(min(max_range, length), device=ranges.device)
    return keys.where(keys < ranges[..., 1:], -1).flatten(-2)


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    sinks: Tensor | None = None,
    *,
    ranges: Tensor | None = None,
    max_range: int | None = None,
    scale: float | None = None,
    value_dim: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each head of q [..., T, H, D] attends to the rows of kv [..., S, D] that its token lists in indices [..., T, K].

    Scores are `scale`·q·key, by default with D^-½. An index outside 0 to S - 1, such as -1, is no key, and a token
    without keys gets zeros. `sinks` [H] join each softmax as one more score, whose value is zero. The values are
    the keys' first `value_dim` channels, by default all.

    `ranges` [..., T, 1 or 2, 2] adds the keys from begin up to end, at most `max_range` of them in each. An end
    must grow by 0 or 1 from one token to the next. `return_lse` adds each softmax's log-sum-exp [..., T, H],
    which has no gradient.
    """
    check_sparse_attention(q, kv, indices, sinks, ranges, max_range, scale, value_dim, return_lse)
    kv, q = as_operands("kv", kv, q)
    dtype = compute_dtype(q)
    lists = [] if ranges is None or max_range is None else [_as_indices(ranges, max_range, kv.shape[-2])]
    keys, present = rows_at(kv.to(dtype), torch.cat(lists if indices is None else [*lists, indices.long()], -1))
    with no_autocast(q.device):
        scores = einsum(q.to(dtype), keys, "... h d, ... k d -> ... h k") * (scale or q.shape[-1] ** -0.5)
        scores = scores.where(present.unsqueeze(-2), -math.inf)
        sink = scores.new_full(q.shape[-2:-1], -math.inf) if sinks is None else sinks.to(dtype)
        # The floor gives a token without keys somewhere to put its weight.
        sink = sink.clamp_min(torch.finfo(dtype).min).expand(q.shape[:-1])
        scores = torch.cat([scores, sink.unsqueeze(-1)], -1)
        # As a tensor core takes them.
        shares = scores.softmax(-1)[..., :-1].to(q.dtype).to(dtype)
        out = einsum(shares, keys[..., :value_dim], "... h k, ... k d -> ... h d").to(q.dtype)
    if not return_lse:
        return out
    lse = scores.detach().logsumexp(-1)
    return out, lse.where(lse != torch.finfo(dtype).min, -math.inf)
