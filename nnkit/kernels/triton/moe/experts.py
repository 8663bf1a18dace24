"""moe_experts: the order of its kernels, for x [T, d], gate_up_proj [E, 2n, d], down_proj [E, d, n] and k choices.

Between the kernels, values lie in R = T·k rows that are sorted by expert. x has the products' dtype, and under
autocast the matrices may have another. Backward sorts again: that takes microseconds, and few tokens never did.
The products gather the rows of x and of the output's gradient as they go.

The routing weights multiply the hidden values, which in float16 could overflow them. So there a weight is split: a
factor of at most 1 in size goes with the hidden values, and the rest, its gain, with the output and its gradient.
"""

import torch
from torch import Tensor

from nnkit.kernels.triton.moe.experts_hidden_backward import hidden_backward
from nnkit.kernels.triton.moe.experts_linear import linear_product
from nnkit.kernels.triton.moe.experts_outer import outer_product
from nnkit.kernels.triton.moe.experts_rows import spread_tokens, sum_rows, sum_shares
from nnkit.kernels.triton.moe.experts_sort import sort_slots
from nnkit.kernels.triton.moe.experts_tiles import FEW_TOKENS, FEW_TOP_K, few_token_tile, many_token_tiles
from nnkit.kernels.triton.moe.experts_up import up_product, up_product_unsorted


def _split(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if dtype != torch.float16:
        return weights, None
    return weights.clamp(-1, 1), weights.abs().clamp_(min=1)


def experts_forward(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    limit: float | None,
    save: bool,
    out: Tensor,
    pre: Tensor,
) -> None:
    experts, width, size = down_proj.shape
    tokens, saved = x.numel() // width, pre if save else None
    if tokens == 0:
        return
    weights, gains = _split(weights, x.dtype)
    if tokens <= FEW_TOKENS and indices.shape[-1] <= FEW_TOP_K:
        # These round the matrices as they load them. A cast would read every expert's.
        itemsize = max(x.itemsize, gate_up_proj.itemsize, down_proj.itemsize)
        up = down = few_token_tile(width, size, itemsize, x.device)
        hidden, order = up_product_unsorted(x, gate_up_proj, indices, weights, limit, saved, up)
    else:
        up, down = many_token_tiles(width, size, x.dtype, x.device)[:2]
        order = sort_slots(indices, weights, experts, up.rows)
        hidden = up_product(x, gate_up_proj.to(x.dtype), order, limit, saved, up)
        down_proj = down_proj.to(x.dtype)
    sum_rows(linear_product(hidden, down_proj, order, down, transposed=True), order.places, out, gains)


def experts_backward(
    grad: Tensor,
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    indices: Tensor,
    weights: Tensor,
    pre: Tensor,
    limit: float | None,
    wanted: list[bool],
    grad_x: Tensor,
    grad_down: Tensor,
    grad_weights: Tensor,
    grad_pre: Tensor,
    owners: Tensor,
    spans: Tensor,
) -> None:
    if x.numel() == 0:
        grad_down.zero_()
        return
    experts, width, size = down_proj.shape
    wants_x, _, wants_down, wants_weights = wanted
    tiles = many_token_tiles(width, size, x.dtype, x.device)
    weights, gains = _split(weights, x.dtype)
    order = sort_slots(indices, weights, experts, tiles.grad_hidden.rows, (owners, spans))
    if gains is not None:
        # Each row needs its own multiple of its token's gradient.
        grad, owners = spread_tokens(grad, order.places, gains), torch.arange(len(pre), out=owners.new_empty(len(pre)))
        order = order._replace(owners=owners)

    filled, needed = grad_pre if len(grad_pre) else None, (wants_down, wants_weights)
    hidden, shares = hidden_backward(grad, down_proj, pre, order, limit, filled, needed, tiles.grad_hidden)
    if shares is not None:
        sum_shares(shares, order.places, gains, grad_weights)
    if wants_x:
        rows = linear_product(grad_pre, gate_up_proj.to(x.dtype), order, tiles.grad_x, transposed=False)
    if hidden is not None:
        outer_product(grad, hidden, owners, spans, grad_down, tiles.grad_down, transposed=False)
    if wants_x:
        # The sum waits on memory and that product on the tensor cores, so they share the multiprocessors.
        sum_rows(rows, order.places, grad_x, beside=wants_down)


def gate_up_backward(
    x: Tensor, gate_up_proj: Tensor, grad_pre: Tensor, owners: Tensor, spans: Tensor, grad_gate_up: Tensor
) -> None:
    if x.numel() == 0:
        grad_gate_up.zero_()
        return
    tile = many_token_tiles(x.shape[-1], grad_pre.shape[1] // 2, x.dtype, x.device).grad_gate_up
    outer_product(x, grad_pre, owners, spans, grad_gate_up, tile, transposed=True)
