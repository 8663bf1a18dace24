"""Top-k over long rows."""

import math
from typing import Any

import torch
from torch import Tensor

from nnkit.functional import selection as eager
from nnkit.ops._kernel import first_order, kernel, needs_grad, selector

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


@kernel("topk.topk", mutates=("indices", "values", "positions"), strided=("input",), asserts=_require_valid_rows)
def _topk_forward(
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


@kernel("topk.scatter")
def _topk_backward(grad: Tensor, positions: Tensor, length: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], length))


_select = selector("topk", _topk_forward, _topk_backward)


class _Values(torch.autograd.Function):
    """Joins values that are already chosen to the input that they came from."""

    @staticmethod
    def forward(ctx: Any, backend: str, input: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(positions)
        ctx.backend, ctx.length = backend, input.shape[-1]
        # An input returned as it is could not be changed in place afterwards.
        return values.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, _topk_backward(ctx.backend, grad, ctx.saved_tensors[0], ctx.length), None, None


def _limit(topk: int, length: int) -> str | None:
    if topk > MAX_TOPK:
        return f"the kernels take a topk of up to {MAX_TOPK}"
    if length > MAX_LENGTH:
        return f"the kernels take rows of up to {MAX_LENGTH} values"
    return None


def topk(
    input: Tensor,
    topk: int,
    sorted: bool = False,
    begin: Tensor | None = None,
    end: Tensor | None = None,
    indices_type: torch.dtype = torch.int64,
    sorted_index: bool = False,
    hint: None = None,
    output_idx: Tensor | None = None,
    output_idx_offset: Tensor | None = None,
    idx_oob_fill_value: int = 2**31 - 1,
    value_oob_fill_value: float = -math.inf,
    return_value: bool = True,
    abort_when_nan_found: bool = True,
) -> tuple[Tensor | None, Tensor]:
    """`nnkit.functional.topk`, in about one read of the input."""
    arguments = (
        input,
        topk,
        sorted,
        begin,
        end,
        indices_type,
        sorted_index,
        hint,
        output_idx,
        output_idx_offset,
        idx_oob_fill_value,
        value_oob_fill_value,
        return_value,
        abort_when_nan_found,
    )
    eager.check_topk(*arguments)
    backend = _select(input, limit=_limit(topk, input.shape[-1]))
    if backend == "eager":
        return eager.topk(*arguments)
    shape, tracked = (*input.shape[:-1], topk), return_value and needs_grad(input)
    indices = input.new_empty(shape, dtype=indices_type) if output_idx is None else output_idx
    values = input.new_empty(shape) if return_value else None
    positions = input.new_empty(shape, dtype=torch.int32) if tracked else None
    _topk_forward(
        backend,
        input.detach() if input.requires_grad else input,
        begin,
        end,
        output_idx_offset,
        indices,
        values,
        positions,
        abort_when_nan_found,
        sorted,
        idx_oob_fill_value,
        float(value_oob_fill_value),
    )
    return _Values.apply(backend, input, values, positions) if tracked else values, indices
