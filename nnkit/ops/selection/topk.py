"""topk, in about one read of the input."""

from typing import Any

import torch
from torch import Tensor

from nnkit._autograd import differentiable, needs_grad
from nnkit.functional.selection import topk as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel

# The candidates for k places, 8 for each, must fit in one program's registers.
MAX_TOPK = 4096
MAX_LENGTH = 2**23


def _require_valid_rows(
    input: Tensor, begin: Tensor | None, end: Tensor | None, offset: Tensor | None, indices: Tensor, *rest: Any
) -> None:
    _values, _positions, abort = rest[:3]
    eager.require_valid_rows(input, begin, end, offset, indices.dtype)
    if abort:
        eager.require_no_nan(input.isnan() & eager.in_range(input, begin, end))


@kernel(mutates=("indices", "values", "positions"), strided=("input",), asserts=_require_valid_rows)
def topk_forward(
    input: Tensor,
    begin: Tensor | None,
    end: Tensor | None,
    offset: Tensor | None,
    indices: Tensor,
    values: Tensor | None,
    positions: Tensor | None,
    abort: bool,
    by_value: bool,
    index_fill: int,
    value_fill: float,
) -> None:
    """`positions` are for backward: they have no offset, and -1 for a fill."""


@kernel("topk_backward")
def topk_backward(grad: Tensor, positions: Tensor, length: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], length))


def _chosen_values(backend: str, input: Tensor, values: Tensor, positions: Tensor) -> tuple[Tensor, int]:
    """Joins values that are already chosen to their input. Returned as they are, they could not be changed in place."""
    return values.clone(), input.shape[-1]


_tracked = differentiable(_chosen_values, topk_backward, wrt=["input"], keeps=["length"])


def selection_limit(input: Tensor, topk: int, *_: object) -> str | None:
    if topk > MAX_TOPK:
        return f"the kernels take a topk of up to {MAX_TOPK}"
    return f"the kernels take rows of up to {MAX_LENGTH} values" if input.shape[-1] > MAX_LENGTH else None


@op(eager.topk, eager.check_topk, limit=selection_limit)
def topk(backend: str, input: Tensor, k: int, by_value: bool, *rest: Any) -> tuple[Tensor | None, Tensor]:
    begin, end, indices_type, _, _, indices, offset, index_fill, value_fill, return_value, abort = rest
    shape, tracked = (*input.shape[:-1], k), return_value and needs_grad(input)
    indices = input.new_empty(shape, dtype=indices_type) if indices is None else indices
    values = input.new_empty(shape) if return_value else None
    positions = input.new_empty(shape, dtype=torch.int32) if tracked else None
    topk_forward(
        backend, input, begin, end, offset, indices, values, positions, abort, by_value, index_fill, value_fill
    )
    return _tracked(backend, input, values, positions) if tracked else values, indices
