"""The Newton-Schulz iteration, which moves a matrix's singular values towards 1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype, no_autocast

Coefficients = Sequence[Sequence[float]] | None

# Eight steps that lift small singular values quickly, and two that settle them at 1.
DEEPSEEK_STEPS = ((3.4445, -4.7750, 2.0315),) * 8 + ((2.0, -1.5, 0.5),) * 2


def check_coefficients(coefficients: Coefficients) -> None:
    if coefficients is not None:
        check.sequence("coefficients", coefficients)
        for step in coefficients:
            check.sequence("coefficients, each step", step, (3,))
            for value in step:
                check.number("coefficients", value, low=-math.inf)


def check_orthogonalize(matrices: Tensor, coefficients: Coefficients) -> None:
    check.tensor("matrices", matrices, (..., "rows", "columns"))
    check_coefficients(coefficients)


def unit_norm(matrices: Tensor) -> Tensor:
    """Each matrix over its Frobenius norm, whose squares neither overflow nor vanish. A subnormal norm counts as 0."""
    # The largest is exact in any dtype, so the division is the first pass that widens them.
    largest = matrices.abs().amax((-2, -1), keepdim=True).to(compute_dtype(matrices))
    x = matrices / largest.clamp(min=torch.finfo(largest.dtype).tiny)
    norm = torch.linalg.matrix_norm(x, keepdim=True)
    return x.div_(norm.masked_fill(norm < 1, math.inf))


def _step(x: Tensor, a: float, b: float, c: float) -> Tensor:
    """A tall X meets the smaller Xᵀ·X from the right, which spares two transposing copies."""
    is_tall = x.shape[1] > x.shape[2]
    gram = x.mT @ x if is_tall else x @ x.mT
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    return torch.baddbmm(x, x, factor.mT, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)


@torch.no_grad()
def orthogonalize(matrices: Tensor, *, coefficients: Coefficients = None) -> Tensor:
    """Bring the singular values of each matrix in [..., n, m] near 1, and keep its singular vectors.

    X starts as the matrix over its Frobenius norm. Then for each (a, b, c) of `coefficients`:

        A = X·Xᵀ,   X = a·X + (b·A + c·A²)·X

    The default is DeepSeek-V4's ten steps. As there, a 16-bit input's products run in 16 bits.
    """
    check_orthogonalize(matrices, coefficients)
    x = unit_norm(matrices).to(torch.bfloat16 if matrices.itemsize == 2 else matrices.dtype)
    x = x.reshape(-1, *x.shape[-2:])
    with no_autocast(x.device):
        for a, b, c in coefficients or DEEPSEEK_STEPS:
            x = _step(x, a, b, c)
    return x.to(matrices.dtype).contiguous().view(matrices.shape)
