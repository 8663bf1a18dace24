"""normalize_weight on weights [T, k]."""

from torch import Tensor

import triton.language as tl
from nnkit.kernels.triton.device import load, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, power_of_two

# Weights per program.
ELEMENTS = 512


@jit_kernel(do_not_specialize=["tokens"])
def _normalize_weight(
    weights_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, slot = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    at, mask = token * TOP_K + slot, (token < tokens) & (slot < TOP_K)
    weights = load(weights_ptr + at, mask)
    total = tl.sum(weights, 1, keep_dims=True) + 1e-20
    shares = tl.div_rn(weights, total)
    if grad_ptr is None:
        store(out_ptr + at, shares, mask)
    else:
        grad = load(grad_ptr + at, mask)
        store(out_ptr + at, (grad - tl.sum(grad * shares, 1, keep_dims=True)) / total, mask)


def normalize_weight_backward(weights: Tensor, grad: Tensor | None, out: Tensor) -> None:
    top_k = weights.shape[-1]
    tokens, tile = weights.numel() // top_k, Tile(ELEMENTS // power_of_two(top_k), power_of_two(top_k))
    _normalize_weight[(cdiv(tokens, tile.rows),)](weights, grad, out, tokens, top_k, **tile.options())


def normalize_weight_forward(weights: Tensor, out: Tensor) -> None:
    normalize_weight_backward(weights, None, out)
