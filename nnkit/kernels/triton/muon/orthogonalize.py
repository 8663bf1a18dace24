"""orthogonalize as a chain of products, of which all but the one with X are symmetric.

For a wide X [n, m], a step is R = X·Xᵀ, Z = a·I + b·R + c·R², X = Z·X. The next step's R is then Z·R·Z, so a pair of
steps can stay among the small matrices and meet X once: 3m + 5n units of n² operations instead of 6m + 2n. Three
steps cannot. They would magnify R's rounding errors 140-fold, and low-rank input then diverges.
"""

import torch
from torch import Tensor

from nnkit.kernels.triton.muon.normalize import normalize
from nnkit.kernels.triton.muon.product import multiply

# 16-bit matrices are held in float16, as pairs need its precision. Stored times this, few entries are subnormal.
_UNIT = 1024.0
# A pair's first step magnifies R's errors by a².
_STEEPEST_PAIRED = 4.2


def iterate(out: Tensor, matrices: Tensor | None, coefficients: list[float]) -> None:
    if not out.numel():
        return
    height, width = out.shape[-2:]
    shape = (out.numel() // (height * width), height + -height % 16, width + -width % 16)
    side, is_tall = min(shape[1:]), shape[1] > shape[2]
    x, spare = (out.new_empty(shape, dtype=torch.float16 if out.itemsize == 2 else out.dtype) for _ in range(2))
    in_pairs = out.itemsize == 2 and max(shape[1:]) >= 1.2 * side
    factor = x.new_empty(len(x), side, side)
    first = x.new_empty(factor.shape) if in_pairs else factor
    normalize(out if matrices is None else matrices, x, _UNIT)

    steps = [coefficients[at : at + 3] for at in range(0, len(coefficients), 3)]
    while steps:
        # Until it takes the next X, `spare` holds a small matrix.
        borrowed = spare.view(-1)[: factor.numel()].view(factor.shape)
        if in_pairs and len(steps) > 1 and abs(steps[0][0]) <= _STEEPEST_PAIRED:
            _pair(x, steps.pop(0), steps.pop(0), factor, first, borrowed)
        else:
            _single(x, steps.pop(0), factor, borrowed)
        if not steps:
            spare = out.view(-1).view(shape) if shape[1:] == (height, width) else spare.view(out.dtype)
        left, right = (x, factor) if is_tall else (factor, x)
        multiply(left, right, spare, _UNIT ** (-1 if steps else -2), flipped=(False, is_tall), symmetric=False)
        x, spare = spare, x
    if shape[1:] != (height, width):
        out.view(-1, height, width).copy_(x[:, :height, :width])


def _single(x: Tensor, step: list[float], out: Tensor, gram: Tensor) -> None:
    """Fill `out` with Z."""
    a, b, c = step
    # A larger shift would round R's diagonal away.
    if abs(b) >= 4 * abs(c):
        _gram(x, gram)
        return _polynomial(gram, step, out)
    # Completing the square spares the second product a read of R, which is a tenth of its time.
    _gram(x, gram, diagonal=b / (2 * c) * _UNIT)
    multiply(gram, gram, out, c / _UNIT, diagonal=(a - b * b / (4 * c)) * _UNIT)


def _pair(x: Tensor, step: list[float], next_step: list[float], out: Tensor, first: Tensor, spare: Tensor) -> None:
    """Fill `out` with Z′·Z. Rounded, the factors do not commute, and another order has up to 20 times the error."""
    _gram(x, out)
    _polynomial(out, step, first)
    multiply(first, out, spare, 1 / _UNIT)
    multiply(spare, first, out, 1 / _UNIT)
    _polynomial(out, next_step, spare)
    multiply(spare, first, out, 1 / _UNIT)


def _gram(x: Tensor, out: Tensor, diagonal: float = 0.0) -> None:
    is_tall = x.shape[1] > x.shape[2]
    multiply(x, x, out, 1 / _UNIT, flipped=(is_tall, not is_tall), diagonal=diagonal)


def _polynomial(gram: Tensor, step: list[float], out: Tensor) -> None:
    a, b, c = step
    multiply(gram, gram, out, c / _UNIT, beta=b, diagonal=a * _UNIT)
