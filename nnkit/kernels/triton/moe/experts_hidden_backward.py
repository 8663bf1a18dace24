"""Backward through the second product and the activation.

With g = grad·down_proj[e] and a = SwiGLU(gate, up), the routing weight's gradient is g·a, so the experts'
outputs need not be kept. The gate and up values get weight·g times their slopes.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.activation.swiglu import clamped
from nnkit.kernels.triton.device import load, loop_bound, quick_sigmoid
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.moe.experts_operands import (
    load_rows,
    matrices_operand,
    multiply,
    own_span,
    span_rows,
    span_tokens,
    store_rows,
)
from nnkit.kernels.triton.moe.experts_sort import Order
from nnkit.kernels.triton.product_tiles import ProductTile
from nnkit.kernels.triton.tiles import cdiv

# Rows per step of the epilogue.
_STRIP = 16


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _bits_of(half: tl.tensor) -> tl.tensor:
    return half.to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def _activation_backward(
    grad: tl.tensor,
    pre: tl.tuple,
    weight: tl.tensor,
    limit: tl.tensor,
    grad_pre_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    span: tl.tuple,
    start: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Store a block's gradients and hidden values, and return its share of the routing weights' gradient."""
    raw_gate, raw_up = pre[0].to(tl.float32), pre[1].to(tl.float32)
    weighted = grad * weight
    gate, up = clamped(raw_gate, raw_up, limit)
    opening = quick_sigmoid(gate)
    silu = gate * opening
    share = tl.sum(grad * (silu * up), 1, keep_dims=True)
    if hidden_ptr is not None:
        store_rows(hidden_ptr, span, start, silu * up * weight, SIZE, SIZE)
    if grad_pre_ptr is not None:
        grad_gate, grad_up = weighted * up * (opening + silu * (1.0 - opening)), weighted * silu
        if limit is not None:
            grad_gate = tl.where(raw_gate <= limit, grad_gate, 0.0)
            grad_up = tl.where(tl.abs(raw_up) <= limit, grad_up, 0.0)
        store_rows(grad_pre_ptr, span, start, grad_gate, SIZE, 2 * SIZE)
        store_rows(grad_pre_ptr + SIZE, span, start, grad_up, SIZE, 2 * SIZE)
    return share


@jit_kernel(do_not_specialize=["tiles"])
def _experts_hidden_backward(
    grad_ptr: tl.tensor,
    matrices: tl.tensor,
    pre_ptr: tl.tensor,
    grad_pre_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tiles: int,
    limit: float | None,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    span, block = own_span(tiles_ptr, 0, tiles, BLOCKS, GROUP)
    if span[2] == 0:
        return
    start = block * COLUMNS
    NARROW: tl.constexpr = pre_ptr.dtype.element_ty == tl.float16
    if matrices is not None:
        tokens = span_tokens(owners_ptr, span, ROWS)
        total = multiply(grad_ptr, matrices, span, tokens, start, WIDTH, SIZE, False, 1, COLUMNS, DEPTH, PRECISION)
        # The product waits in L2, where its gradients will replace it. That frees the registers, and lets
        # a pipelined loop over whole rows bring it back with the gate and up values.
        if NARROW:
            # Ahead of its weight it may overflow float16, so its float32 bits wait in the gate's place and the up's.
            bits = total.to(tl.uint32, bitcast=True)
            store_rows(grad_pre_ptr, span, start, _as_half(bits >> 16), SIZE, 2 * SIZE)
            store_rows(grad_pre_ptr + SIZE, span, start, _as_half(bits), SIZE, 2 * SIZE)
        else:
            store_rows(grad_pre_ptr, span, start, total, SIZE, 2 * SIZE)
        tl.debug_barrier()
    for step in tl.range(loop_bound(tl.cdiv(span[2], STRIP)), num_stages=5):
        strip = (span[0], span[1] + step * STRIP, span[2] - step * STRIP)
        rows = span_rows(strip, 0, STRIP)
        part = tl.zeros((STRIP, COLUMNS), tl.float32)
        if matrices is not None:
            high = load_rows(grad_pre_ptr, strip, 0, rows, start, SIZE, COLUMNS, 2 * SIZE)
            if NARROW:
                low = load_rows(grad_pre_ptr + SIZE, strip, 0, rows, start, SIZE, COLUMNS, 2 * SIZE)
                part = (_bits_of(high) << 16 | _bits_of(low)).to(tl.float32, bitcast=True)
            else:
                part = high.to(tl.float32)
        gate = load_rows(pre_ptr, strip, 0, rows, start, SIZE, COLUMNS, 2 * SIZE)
        up = load_rows(pre_ptr + SIZE, strip, 0, rows, start, SIZE, COLUMNS, 2 * SIZE)
        weight = load(row_weights_ptr + rows[0], rows[1])
        share = _activation_backward(part, (gate, up), weight, limit, grad_pre_ptr, hidden_ptr, strip, start, SIZE)
        if shares_ptr is not None:
            tl.store(shares_ptr + rows[0] * BLOCKS + block, share, rows[1])


def hidden_backward(
    grad: Tensor,
    down_proj: Tensor,
    pre: Tensor,
    order: Order,
    limit: float | None,
    grad_pre: Tensor | None,
    wanted: tuple[bool, bool],
    tile: ProductTile,
) -> tuple[Tensor | None, Tensor | None]:
    """Those `wanted` of: the hidden rows [R, n], and shares of the weights' gradient [R, ·].

    `grad_pre` [R, 2n], which the shares need, gets pre's gradient. The order's owners are rows of `grad`.
    """
    (_, width, size), rows, tiles = down_proj.shape, len(pre), len(order.tiles)
    blocks = cdiv(size, tile.columns)
    hidden = pre.new_empty(rows, size) if wanted[0] else None
    shares = pre.new_empty(rows, blocks, dtype=torch.float32) if wanted[1] else None
    _experts_hidden_backward[(tiles * blocks,)](
        grad,
        None if grad_pre is None else matrices_operand(down_proj.to(pre.dtype), tile, transposed=False),
        pre,
        grad_pre,
        hidden,
        shares,
        order.owners,
        order.row_weights,
        order.tiles,
        tiles,
        limit,
        width,
        size,
        _STRIP,
        GROUP=tile.group,
        **tile.options(pre),
    )
    return hidden, shares
