"""orthogonalize, on products that form only one triangle of a symmetric result."""

import torch
from torch import Tensor

from nnkit.functional.muon import orthogonalize as eager
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS, Coefficients
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel, like
from nnkit.ops._limits import row_limit

# A tile of a triangle is found by a square root in float32.
_MAX_SIDE = 2**16


@kernel(mutates=("out",))
def iterate(out: Tensor, matrices: Tensor | None, coefficients: list[float]) -> None:
    """Fills `out`. Without `matrices`, that comes holding them."""


def _flat(coefficients: Coefficients) -> list[float]:
    return [float(value) for step in coefficients or DEEPSEEK_STEPS for value in step]


def size_limit(rows: int, columns: int) -> str | None:
    if min(rows, columns) > _MAX_SIDE:
        return f"the kernels take a shorter side of up to {_MAX_SIDE}, got {min(rows, columns)}"
    return row_limit(max(rows, columns))


def orthogonalize_(backend: str, matrices: Tensor, coefficients: Coefficients) -> None:
    """In place, on any backend."""
    if backend == "triton":
        iterate(backend, matrices, None, _flat(coefficients))
    else:
        matrices.copy_(eager.orthogonalize(matrices, coefficients=coefficients))


def matrix_scratch(backend: str, dtype: torch.dtype, rows: int, columns: int) -> int:
    """A bound on the bytes that `orthogonalize_` takes for each matrix."""
    if backend != "triton":
        # The old X, the new one and two products, and as much as one of them for the library's own use.
        return 5 * dtype.itemsize * rows * columns
    # Two copies and two products, with sides padded to 16.
    return 4 * dtype.itemsize * (rows + -rows % 16) * (columns + -columns % 16)


@op(
    eager.orthogonalize,
    eager.check_orthogonalize,
    limit=lambda matrices, _: size_limit(*matrices.shape[-2:]),
    definition_on=("tilelang",),
)
def orthogonalize(backend: str, matrices: Tensor, coefficients: Coefficients) -> Tensor:
    iterate(backend, out := like(matrices.detach()), matrices.detach(), _flat(coefficients))
    return out
