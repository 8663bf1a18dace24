"""A table lookup whose gradient is summed in float32, in a fixed order.

`F.embedding` gives neither: its CPU backward adds in the table's dtype, and torch.compile turns it into atomics.
"""

from typing import Any

import torch
from torch import Tensor

from nnkit.functional._precision import compute_dtype


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows] [..., width], for valid int64 rows [...]."""
    return _Lookup.apply(table, rows.reshape(-1)).reshape(*rows.shape, table.shape[1])


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.num_rows = table.shape[0]
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_into_rows(grad, *ctx.saved_tensors, ctx.num_rows), None


@torch.library.custom_op("nnkit::sum_into_rows", mutates_args=())
def _sum_into_rows(values: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    # Each row's sum is formed at its first place in sorted order, so the float32 scratch is not table-sized.
    slots = torch.searchsorted(rows.sort().values, rows.contiguous())
    wide = values.to(compute_dtype(values))
    sums = wide.new_zeros(wide.shape)
    # index_add_ uses atomics on a GPU, and index_put_ does on a CPU.
    if values.device.type == "cpu":
        sums.index_add_(0, slots, wide)
    else:
        sums.index_put_((slots,), wide, accumulate=True)
    return values.new_zeros(num_rows, values.shape[1]).index_put_((rows,), sums.to(values.dtype)[slots])


@_sum_into_rows.register_fake
def _(values: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    return values.new_empty(num_rows, values.shape[1])
