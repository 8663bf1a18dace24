"""dequantize, in one launch for either layout of the scales."""

import torch
from torch import Tensor

from nnkit.functional.quant import dequantize as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel
from nnkit.ops._limits import row_limit


@kernel()
def dequantize_forward(data: Tensor, scales: Tensor, by_column: bool, dtype: torch.dtype) -> Tensor:
    return data.new_empty((*data.shape[:-1], eager.unpacked_width(data)), dtype=dtype)


@op(eager.dequantize, eager.check_dequantize, limit=lambda data, _, dtype: row_limit(eager.unpacked_width(data), dtype))
def dequantize(backend: str, data: Tensor, scales: Tensor, out_dtype: torch.dtype) -> Tensor:
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    # A lone row is contiguous either way. Its strides still tell, so it takes the kernel of larger batches.
    by_column = scales.ndim > 1 and scales.stride(-2) == 1 and scales.movedim(-1, 0).is_contiguous()
    return dequantize_forward(backend, data, scales.movedim(-1, 0) if by_column else scales, by_column, out_dtype)
