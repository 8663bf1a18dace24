"""topk: rows too long for one selection are first narrowed to their k best groups of neighbours.

A value outside those groups loses to k maxima, each larger than it or equal and earlier. So the result is
exact, ties included, and no step depends on what the values are. The best groups are a top-k of their own.
"""

import functools
import math

import torch
from torch import Tensor

from nnkit.kernels.triton.selection.maxima import group_maxima
from nnkit.kernels.triton.selection.select import CAPACITY, Groups, Outputs, select
from nnkit.kernels.triton.selection.sort import sort_selection
from nnkit.kernels.triton.selection.window import Rows, as_rows
from nnkit.kernels.triton.tiles import power_of_two


@functools.cache
def _group(length: int, k: int) -> int:
    """Makes about as many maxima as candidates, for the least work on both. The arguments are powers of two."""
    return max(min(power_of_two(math.isqrt(length // k - 1) + 1), CAPACITY // k, 64), 8)


def group_size(rows: Rows, k: int) -> int:
    """The size of the groups whose maxima narrow these rows, or 0 if one selection takes them whole."""
    return _group(power_of_two(rows.places), power_of_two(k)) if rows.places > CAPACITY else 0


def select_from_any_length(
    rows: Rows, begin: Tensor | None, end: Tensor | None, nan: str, outputs: Outputs, known: Groups | None = None
) -> None:
    """`known` has maxima that another pass has found, for a k at least as large."""
    k, groups = outputs.indices.shape[-1], Groups()
    if size := known.size if known else group_size(rows, k):
        listed = rows.base.new_empty((rows.height, k), dtype=torch.int32)
        maxima = (known and known.maxima) or group_maxima(rows, begin, end, size, skip_nan=nan == "skip")
        groups = Groups(listed, size, maxima if maxima.length <= CAPACITY else None)
        if groups.maxima is None:
            select_from_any_length(maxima, None, None, "highest", Outputs(listed))
    select(rows, begin, end, groups, nan, outputs)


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
    if by_value and values is None:
        values = input.new_empty(indices.shape)
    rows, outputs = as_rows(input), Outputs(indices, values, positions, offset, index_fill, value_fill)
    select_from_any_length(rows, begin, end, "abort" if abort else "mark", outputs)
    if by_value:
        sort_selection(outputs, rows, begin, end)
