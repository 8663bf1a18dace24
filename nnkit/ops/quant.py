"""Quantisation to FP8, MXFP8 and MXFP4. The kernels see scales laid out by column as a contiguous [groups, ...]."""

import torch
from torch import Tensor

from nnkit.functional import quant as eager
from nnkit.ops._kernel import kernel, selector
from nnkit.ops.activation import row_limit


@kernel("quant.quantize")
def _quantize(
    x: Tensor, group_size: int, fmt: str, gated: bool, limit: float | None, by_column: bool
) -> tuple[Tensor, Tensor]:
    lead, width = x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1]
    shape = (width // group_size, *lead) if by_column else (*lead, width // group_size)
    scales = x.new_empty(shape, dtype=torch.float32 if fmt == "fp8" else torch.uint8)
    if fmt == "mxfp4":
        return x.new_empty((*lead, width // 2), dtype=torch.uint8), scales
    return x.new_empty((*lead, width), dtype=torch.float8_e4m3fn), scales


@kernel("quant.dequantize")
def _dequantize(data: Tensor, scales: Tensor, by_column: bool, dtype: torch.dtype) -> Tensor:
    return data.new_empty((*data.shape[:-1], eager.unpacked_width(data)), dtype=dtype)


_select_quantize = selector("quantize", _quantize)
_select_gated = selector("silu_and_mul_quant", _quantize)
_select_dequantize = selector("dequantize", _dequantize)


def _in_layout(
    backend: str, x: Tensor, group_size: int | None, fmt: str, gated: bool, limit: float | None, scale_layout: str
) -> tuple[Tensor, Tensor]:
    by_column, group_size = scale_layout == "column", group_size or eager.DEFAULT_GROUP_SIZES[fmt]
    data, scales = _quantize(backend, x.detach(), group_size, fmt, gated, limit, by_column)
    return data, scales.movedim(0, -1) if by_column else scales


def quantize(
    x: Tensor, group_size: int | None = None, fmt: str = "fp8", *, scale_layout: str = "row"
) -> tuple[Tensor, Tensor]:
    """`nnkit.functional.quantize`, in one launch."""
    eager.check_quantize(x, group_size, fmt, scale_layout)
    backend = _select_quantize(x, limit=row_limit(x.shape[-1]))
    if backend == "eager":
        return eager.quantize(x, group_size, fmt, scale_layout=scale_layout)
    return _in_layout(backend, x, group_size, fmt, False, None, scale_layout)


def silu_and_mul_quant(
    x: Tensor, group_size: int | None = None, fmt: str = "fp8", limit: float | None = None, *, scale_layout: str = "row"
) -> tuple[Tensor, Tensor]:
    """`nnkit.functional.silu_and_mul_quant`, in one launch."""
    eager.check_silu_and_mul_quant(x, group_size, fmt, limit, scale_layout)
    backend = _select_gated(x, limit=row_limit(x.shape[-1]))
    if backend == "eager":
        return eager.silu_and_mul_quant(x, group_size, fmt, limit, scale_layout=scale_layout)
    return _in_layout(backend, x, group_size, fmt, True, float(limit) if limit else None, scale_layout)


def dequantize(data: Tensor, scales: Tensor, *, out_dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`nnkit.functional.dequantize`, in one launch for either layout of the scales."""
    eager.check_dequantize(data, scales, out_dtype)
    backend = _select_dequantize(data, limit=row_limit(eager.unpacked_width(data), out_dtype))
    if backend == "eager":
        return eager.dequantize(data, scales, out_dtype=out_dtype)
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    # A lone row is contiguous either way. Its strides still tell, so it takes the kernel of larger batches.
    by_column = scales.ndim > 1 and scales.stride(-2) == 1 and scales.movedim(-1, 0).is_contiguous()
    scales = scales.movedim(-1, 0) if by_column else scales
    return _dequantize(backend, data.detach(), scales.detach(), by_column, out_dtype)
