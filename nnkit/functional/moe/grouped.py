"""Matrix products over rows that are sorted into groups. The int32 `ends` [G] says where each group stops.

They are custom ops because torch.compile cannot trace a loop over sizes that depend on the data.
torch_npu's product has never run here, so an NPU takes it only with `npu_product`, which comes with the opt-in.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nnkit._torch import FLOP_FORMULAS, announce_flops

# What torch's CUDA kernel asks for: addresses and row lengths in multiples of 16 bytes, and under 1024 groups.
_ALIGNMENT = 16
_GROUP_LIMIT = 1024
# torch_npu's takes up to 1024 groups, and rows of under 65536 values. Its `group_type` names the axis that is grouped.
_NPU_WIDTH_LIMIT = 2**16
_BY_ROWS, _BY_SUMMED_AXIS = 0, 2


def _has_grouped_kernel(rows: Tensor) -> bool:
    return rows.device.type == "cuda" and rows.dtype == torch.bfloat16


def _suits_grouped_mm(rows: Tensor, other_width: int, ends: Tensor, npu_product: bool) -> bool:
    widths = (rows.shape[1], other_width)
    if rows.device.type == "npu":
        # It knows a transposed matrix by its strides, which a side of 1 leaves in doubt.
        fits = len(rows) > 1 and all(1 < width < _NPU_WIDTH_LIMIT for width in widths) and len(ends) <= _GROUP_LIMIT
        # CANN lists no float32 for the 950.
        return npu_product and fits and rows.itemsize == 2
    aligned = all(width * rows.itemsize % _ALIGNMENT == 0 for width in widths)
    return len(rows) > 0 and _has_grouped_kernel(rows) and aligned and len(ends) < _GROUP_LIMIT


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if left.device.type != "npu":
        return F.grouped_mm(left, right, offs=ends)
    axis, rows = (_BY_ROWS, len(left)) if right.ndim == 3 else (_BY_SUMMED_AXIS, len(right))
    # Its last group must end at the last row. One tensor comes back for all groups, and the list holds their ends.
    ends = torch.cat([ends[:-1], ends.new_full((1,), rows)]).long()
    form = {"split_item": 2, "group_list_type": 0, "group_type": axis}
    return torch.ops.npu.npu_grouped_matmul([left], [right], group_list=ends, **form)[0]


def _past_the_groups(rows: Tensor, ends: Tensor) -> Tensor:
    return (torch.arange(len(rows), device=rows.device) >= ends[-1]).unsqueeze(-1)


def is_grouped_on_device(device: torch.device, dtype: torch.dtype, groups: int, *widths: int) -> bool:
    """Whether the products on this GPU leave the host alone. On other GPUs torch's own loops over the groups."""
    has_kernel = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
    aligned = all(width * dtype.itemsize % _ALIGNMENT == 0 for width in widths)
    return has_kernel and dtype == torch.bfloat16 and aligned and groups < _GROUP_LIMIT


def _packed(tensor: Tensor) -> Tensor:
    # Flattening also resets the strides of dimensions of size 1, which `contiguous` leaves as they are.
    flat = tensor.contiguous().view(-1)
    return (flat.clone() if flat.data_ptr() % _ALIGNMENT else flat).view(tensor.shape)


def _occupied(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, and those rows. This waits for the device."""
    return (
        (group, slice(start, end)) for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])) if end > start
    )


@torch.library.custom_op("nnkit::grouped_linear", mutates_args=())
def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor, npu_product: bool) -> Tensor:
    """rows [R, K] times their group's weight [G, N, K], transposed: [R, N]. Rows past the last group give 0."""
    if _suits_grouped_mm(rows, weight.shape[1], ends, npu_product):
        matrices = _packed(weight.mT) if weight.mT.is_contiguous() else _packed(weight).mT
        return _grouped_mm(_packed(rows), matrices, ends).masked_fill_(_past_the_groups(rows, ends), 0)
    out = rows.new_zeros(len(rows), weight.shape[1])
    if len(rows) > 0:
        for group, span in _occupied(ends):
            torch.mm(rows[span], weight[group].T, out=out[span])
    return out


@torch.library.custom_op("nnkit::grouped_outer", mutates_args=())
def _grouped_outer(left: Tensor, right: Tensor, ends: Tensor, npu_product: bool) -> Tensor:
    """leftᵀ·right over each group's rows: [G, N, K] from [R, N] and [R, K]."""
    if _suits_grouped_mm(left, right.shape[1], ends, npu_product):
        if left.device.type == "npu":
            left, right = (each.masked_fill(_past_the_groups(each, ends), 0) for each in (left, right))
        # Neither library promises to write the product of an empty group.
        empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return _grouped_mm(_packed(left).T, _packed(right), ends).masked_fill_(empty.view(-1, 1, 1), 0)
    out = left.new_zeros(len(ends), left.shape[1], right.shape[1])
    if len(left) > 0:
        for group, span in _occupied(ends):
            torch.mm(left[span].T, right[span], out=out[group])
    return out


@grouped_linear.register_fake
def _(rows: Tensor, weight: Tensor, ends: Tensor, npu_product: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1])


@_grouped_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor, npu_product: bool) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.npu_product = inputs[-1]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
    rows, weight, ends = ctx.saved_tensors
    announce_flops()
    grad_rows = grouped_linear(grad, weight.mT, ends, ctx.npu_product) if ctx.needs_input_grad[0] else None
    grad_weight = _grouped_outer(grad, rows, ends, ctx.npu_product) if ctx.needs_input_grad[1] else None
    return grad_rows, grad_weight, None, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
    left, right, ends = ctx.saved_tensors
    groups = (ends, ctx.npu_product)
    return grouped_linear(right, grad, *groups), grouped_linear(left, grad.mT, *groups), None, None


grouped_linear.register_autograd(_linear_backward, setup_context=_save_inputs)
_grouped_outer.register_autograd(_outer_backward, setup_context=_save_inputs)
FLOP_FORMULAS[torch.ops.nnkit.grouped_linear] = lambda rows, weight, *_, out_val: 2 * rows.numel() * weight.shape[1]
FLOP_FORMULAS[torch.ops.nnkit.grouped_outer] = lambda left, right, *_, out_val: 2 * left.numel() * right.shape[1]
