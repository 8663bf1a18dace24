"""quantize and silu_and_mul_quant, in one launch. The kernel writes scales by column as a contiguous [groups, ...]."""

import torch
from torch import Tensor

from nnkit.functional.quant import quantize as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel
from nnkit.ops._limits import row_limit


@kernel()
def quantize_forward(
    x: Tensor, group_size: int, fmt: str, gated: bool, limit: float | None, by_column: bool
) -> tuple[Tensor, Tensor]:
    lead, width = x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1]
    shape = (width // group_size, *lead) if by_column else (*lead, width // group_size)
    scales = x.new_empty(shape, dtype=torch.float32 if fmt == "fp8" else torch.uint8)
    if fmt == "mxfp4":
        return x.new_empty((*lead, width // 2), dtype=torch.uint8), scales
    return x.new_empty((*lead, width), dtype=torch.float8_e4m3fn), scales


def _in_layout(
    backend: str, x: Tensor, group_size: int | None, fmt: str, gated: bool, limit: float | None, scale_layout: str
) -> tuple[Tensor, Tensor]:
    by_column, group_size = scale_layout == "column", group_size or eager.DEFAULT_GROUP_SIZES[fmt]
    data, scales = quantize_forward(backend, x, group_size, fmt, gated, limit, by_column)
    return data, scales.movedim(0, -1) if by_column else scales


def _limit(x: Tensor, *_: object) -> str | None:
    return row_limit(x.shape[-1])


@op(eager.quantize, eager.check_quantize, limit=_limit)
def quantize(backend: str, x: Tensor, group_size: int | None, fmt: str, scale_layout: str) -> tuple[Tensor, Tensor]:
    return _in_layout(backend, x, group_size, fmt, False, None, scale_layout)


@op(eager.silu_and_mul_quant, eager.check_silu_and_mul_quant, limit=_limit)
def silu_and_mul_quant(
    backend: str, x: Tensor, group_size: int | None, fmt: str, limit: float | None, scale_layout: str
) -> tuple[Tensor, Tensor]:
    return _in_layout(backend, x, group_size, fmt, True, limit or None, scale_layout)
