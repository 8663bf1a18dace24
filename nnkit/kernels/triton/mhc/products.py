"""The matrix products between the streams and float32 operands: their precision, and how streams share one."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, narrow, narrow_for_reuse
from nnkit.kernels.triton.mhc.streams import quarters
from nnkit.kernels.triton.tiles import hardware, power_of_two


def precision(x: Tensor) -> str:
    """How products of float32 operands run for streams x: TF32 where x is 16-bit or torch allows it."""
    allowed = x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and hardware(x.device).has_tf32 else "ieee"


def is_tuned(x: Tensor) -> bool:
    """Whether the large, pipelined tiles fit. Other streams and devices get small ones that fit anywhere."""
    return x.dtype == torch.bfloat16 and x.shape[-2] <= 4 and hardware(x.device).large_shared_memory


def padded_mixes(mixes: int) -> int:
    """The rows of fn, padded to a size that tl.dot takes."""
    return max(power_of_two(mixes), 16)


def group_size(x: Tensor) -> int:
    """How many streams share a product. Each product costs a fence and a wait."""
    return 4 if is_tuned(x) and x.shape[-2] == 4 else 1


@triton.jit
def group_columns(first: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The columns of fn that meet the first group's tile, which starts at column `first`, and which exist."""
    index = tl.arange(0, GROUP * COLUMNS)
    column = first + index % COLUMNS
    return index // COLUMNS * WIDTH + column, column < WIDTH


@triton.jit
def grouped(tiles: tl.tuple, GROUP: tl.constexpr) -> tl.tuple:
    """Each GROUP of the streams' tiles, side by side as one."""
    if GROUP == 4:
        joined = tl.permute(tl.join(tl.join(tiles[0], tiles[2]), tl.join(tiles[1], tiles[3])), (0, 2, 3, 1))
        result = (tl.reshape(joined, (joined.shape[0], 4 * joined.shape[3])),)
    else:
        result = tiles
    return result


@triton.jit
def _ungrouped(tile: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    if GROUP == 4:
        result = quarters(tl.permute(tl.reshape(tile, (tile.shape[0], 2, 2, tile.shape[1] // 4)), (0, 3, 1, 2)))
    else:
        result = (tile,)
    return result


@triton.jit
def split_wide(wide: tl.tensor, STREAM_DTYPE: tl.constexpr) -> tl.tuple:
    """A float32 operand as the terms that `add_product` multiplies a stream by."""
    if tl.bfloat16 == STREAM_DTYPE:
        # Two bfloat16 halves keep 16 bits to TF32's 11, and the stream needs no conversion.
        high = narrow_for_reuse(wide, tl.bfloat16)
        terms = (narrow(wide - high.to(tl.float32), tl.bfloat16), high)
    else:
        terms = (wide,)
    return terms


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + left @ right, of a stream as it is stored and one of `split_wide`'s terms."""
    if left.dtype == tl.bfloat16 and not INTERPRETED:
        total = tl.dot(left, right, total)
    else:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def back_project(grad_projection: tl.tensor, fn: tl.tensor, GROUP: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    """grad_projection [ROWS, mixes] @ fn.T for a group's tile fn [GROUP·COLUMNS, mixes], as a tile per stream."""
    products = _ungrouped(tl.trans(tl.dot(fn, tl.trans(grad_projection), input_precision=PRECISION)), GROUP)
    # A scan over one element changes nothing, but the tensor cores' layout does not spread past it. In that
    # layout a thread has several tokens, and their coefficients would spill.
    tiles = ()
    for i in tl.static_range(GROUP):
        tiles += (tl.reshape(tl.cumsum(products[i][:, :, None], 2), products[i].shape),)
    return tiles
