"""From the codes and scales of `quantize` back to floats."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit.functional._formats import from_e2m1, from_e8m0
from nnkit.functional.quant.quantize import GROUP_SIZES

E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def unpacked_width(data: Tensor) -> int:
    return data.shape[-1] * (2 if data.dtype == torch.uint8 else 1)


def check_dequantize(data: Tensor, scales: Tensor, out_dtype: torch.dtype) -> None:
    check.tensor("data", data, (..., "width"), dtypes=(check.FP8, torch.uint8))
    dtypes = E8M0_DTYPES if data.dtype == torch.uint8 else (torch.float32, *E8M0_DTYPES)
    check.tensor("scales", scales, (*data.shape[:-1], "groups"), dtypes=dtypes, device=data.device)
    width, groups = unpacked_width(data), scales.shape[-1]
    if not any(groups * size == width for size in GROUP_SIZES):
        raise ValueError(
            f"scales: expected shape [..., groups], a scale for every 32, 64 or 128 of the {width} values in a row, "
            f"got {list(scales.shape)}"
        )
    check.choice("out_dtype", out_dtype, check.FLOATS)


def dequantize(data: Tensor, scales: Tensor, *, out_dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values [..., d] that `quantize`'s results stand for. Dtypes and shapes tell the format and group size."""
    check_dequantize(data, scales, out_dtype)
    data, scales = data.detach(), scales.detach()
    values = from_e2m1(data) if data.dtype == torch.uint8 else data.float()
    factors = scales if scales.dtype == torch.float32 else from_e8m0(scales.view(torch.uint8))
    groups = values.unflatten(-1, (scales.shape[-1], values.shape[-1] // scales.shape[-1]))
    wide = torch.promote_types(out_dtype, torch.float32)
    return (groups.to(wide) * factors.unsqueeze(-1)).flatten(-2).to(out_dtype).contiguous()
