"""silu_and_mul in both directions, and scaled_silu_and_mul."""

import torch
from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.activation.swiglu import clamped, load_swiglu
from nnkit.kernels.triton.activation.tiling import own_offsets, run_length, streaming_tile, tile_grid
from nnkit.kernels.triton.device import load, quick_sigmoid, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.quant.formats import to_e4m3

# A tile's columns at most, its values, and warps.
_TILES = {"forward": (1024, 1024, 4), "scaled": (1024, 1024, 4), "backward": (1024, 1024, 4)}


@jit_kernel(do_not_specialize=["rows"])
def _silu_and_mul(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int64,
    limit: float | None,
    scale: float | None,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    source, mask = own_offsets(rows, WIDTH, 2 * WIDTH, ROWS, COLUMNS, RUN)
    target, _ = own_offsets(rows, WIDTH, WIDTH, ROWS, COLUMNS, RUN)
    value = load_swiglu(x_ptr + source, mask, limit, WIDTH)
    if scale_ptr is not None:
        value *= tl.div_rn(1.0, tl.load(scale_ptr))
    elif scale is not None:
        value *= tl.div_rn(1.0, tl.cast(scale, tl.float32))
    if out_ptr.dtype.element_ty == tl.uint8:
        tl.store(out_ptr + target, to_e4m3(value), mask)
    else:
        store(out_ptr + target, value, mask)


@jit_kernel(do_not_specialize=["rows"])
def _silu_and_mul_backward(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    rows: tl.int64,
    limit: float | None,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair, mask = own_offsets(rows, WIDTH, 2 * WIDTH, ROWS, COLUMNS, RUN)
    single, _ = own_offsets(rows, WIDTH, WIDTH, ROWS, COLUMNS, RUN)
    raw_gate, raw_up, grad = load(x_ptr + pair, mask), load(x_ptr + pair + WIDTH, mask), load(grad_ptr + single, mask)
    gate, up = clamped(raw_gate, raw_up, limit)
    opening = quick_sigmoid(gate)
    grad_gate, grad_up = grad * up * opening * (1.0 + gate * (1.0 - opening)), grad * (gate * opening)
    if limit is not None:
        grad_gate = tl.where(raw_gate <= limit, grad_gate, 0.0)
        grad_up = tl.where(tl.abs(raw_up) <= limit, grad_up, 0.0)
    store(grad_x_ptr + pair, grad_gate, mask)
    store(grad_x_ptr + pair + WIDTH, grad_up, mask)


def silu_and_mul_forward(
    x: Tensor, limit: float | None, scale_tensor: Tensor | None, scale: float | None, dtype: torch.dtype, out: Tensor
) -> None:
    width, fp8 = out.shape[-1], dtype == torch.float8_e4m3fn
    rows, tile = out.numel() // width, streaming_tile(width, *_TILES["scaled" if fp8 else "forward"])
    # Before Ada, Triton refuses a pointer to FP8.
    out = out.view(torch.uint8) if fp8 else out
    _silu_and_mul[tile_grid(rows, width, tile)](
        x, scale_tensor, out, rows, limit, scale, width, run_length(x, out), **tile.options()
    )


def silu_and_mul_backward(x: Tensor, grad: Tensor, limit: float | None, grad_x: Tensor) -> None:
    width = grad.shape[-1]
    rows, tile = grad.numel() // width, streaming_tile(width, *_TILES["backward"])
    _silu_and_mul_backward[tile_grid(rows, width, tile)](
        x, grad, grad_x, rows, limit, width, run_length(x, grad), **tile.options()
    )
