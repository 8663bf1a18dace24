"""Engram's lookup: from row ids to what the table holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._checks import checked_ids
from nnkit._precision import compute_dtype
from nnkit._torch import disable_compile, unchecked_sparse_tensor
from nnkit.functional._formats import from_e8m0
from nnkit.functional.engram.hash import MAX_ROWS

# The values of an FP8 row that share a scale.
SCALE_GROUP = 32


def check_engram_lookup(rows: Tensor, table: Tensor, scales: Tensor | None, sparse: bool) -> None:
    check.tensor("rows", rows, (..., "columns"), dtypes=check.INDICES)
    check.tensor("table", table, ("num_rows", "width"), dtypes=check.FLOATS if scales is None else (check.FP8,))
    if table.device != rows.device and not table.is_cpu:
        raise ValueError(f"table: expected a tensor on {rows.device} or the CPU, got one on {table.device}")
    num_rows, width = table.shape
    if num_rows > MAX_ROWS:
        raise ValueError(f"table: expected at most 2³¹ rows, got {num_rows}")
    if scales is not None:
        if width % SCALE_GROUP:
            raise ValueError(f"table: expected FP8 rows in whole groups of {SCALE_GROUP}, got a width of {width}")
        check.tensor("scales", scales, (num_rows, width // SCALE_GROUP), dtypes=(torch.uint8,), device=table.device)
    check.flag("sparse", sparse)


def engram_lookup(rows: Tensor, table: Tensor, scales: Tensor | None = None, sparse: bool = False) -> Tensor:
    """The rows [..., C] of table [R, W], side by side: [..., C·W], on the device of the ids.

    The table may lie on the CPU. With `sparse`, its gradient is a COO tensor with one row per lookup.
    With the E8M0 bytes `scales` [R, W/32] it is FP8 and gets no gradient, and the result is bfloat16.
    """
    check_engram_lookup(rows, table, scales, sparse)
    ids = checked_ids("rows", rows.to(table.device), table.shape[0]).reshape(-1)
    if scales is not None:
        found = dequantize(table.detach().index_select(0, ids), scales.index_select(0, ids)).bfloat16()
    else:
        found = _sparse_lookup(table, ids) if sparse else _Lookup.apply(table, ids, False)
    return found.reshape(*rows.shape[:-1], rows.shape[-1] * table.shape[1]).to(rows.device)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """float32 from FP8 codes [R, W]. Each 32 in a row share a byte b of `scales`: 2^(b − 127), or NaN for 255."""
    return codes.float() * from_e8m0(scales).repeat_interleave(SCALE_GROUP, 1)[:, : codes.shape[1]]


class _Lookup(torch.autograd.Function):
    """Sums a dense gradient in float32 and in a fixed order.

    `F.embedding` does neither: its CPU backward adds in the table's dtype, and torch.compile turns it into atomics.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.num_rows, ctx.sparse = table.shape[0], sparse
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (list_rows if ctx.sparse else sum_into_rows)(grad, ctx.saved_tensors[0], ctx.num_rows), None, None


# torch.compile cannot trace a sparse tensor.
@disable_compile
def _sparse_lookup(table: Tensor, rows: Tensor) -> Tensor:
    return _Lookup.apply(table, rows, True)


def list_rows(values: Tensor, rows: Tensor, num_rows: int, copy_ids: bool = True) -> Tensor:
    """The sparse gradient of a table of `num_rows`, from that of its looked-up `rows`."""
    # The gradient outlives the caller's ids. On a CPU, torch adds bfloat16 ones only if they are contiguous,
    # and float16 ones not at all.
    indices, values = rows.to(values.device, torch.int64, copy=copy_ids).unsqueeze(0), values.contiguous()
    if values.is_cpu and values.dtype == torch.float16:
        values = values.float()
    return sparse_tensor(indices, values, (num_rows, values.shape[1]), coalesced=False)


def sparse_tensor(indices: Tensor, values: Tensor, shape: Sequence[int], coalesced: bool) -> Tensor:
    """`torch.sparse_coo_tensor` for valid indices."""
    return unchecked_sparse_tensor(
        indices,
        values,
        shape,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=coalesced,
    )


def sum_by_slot(values: Tensor, slots: Tensor, count: int) -> Tensor:
    """[count, W], unrounded: each slot's sum of the values [n, W] that `slots` [n] sends to it, in a fixed order."""
    wide = values.to(compute_dtype(values))
    sums = wide.new_zeros(count, wide.shape[1])
    # index_add_ uses atomics on a GPU, and index_put_ does on a CPU.
    return sums.index_add_(0, slots, wide) if values.is_cpu else sums.index_put_((slots,), wide, accumulate=True)


@torch.library.custom_op("nnkit::sum_into_rows", mutates_args=())
def sum_into_rows(values: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """The dense gradient of a table of `num_rows`, from that of its looked-up `rows`."""
    # Each row's sum is formed at its first place in sorted order, so the float32 scratch is not table-sized.
    slots = torch.searchsorted(rows.sort().values, rows.contiguous())
    sums = sum_by_slot(values, slots, len(values)).to(values.dtype)
    return values.new_zeros(num_rows, values.shape[1]).index_put_((rows,), sums[slots])


@sum_into_rows.register_fake
def _(values: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    return values.new_empty(num_rows, values.shape[1])
