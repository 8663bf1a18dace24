"""A head's channels in parts: those that are key and value, and any that are key only. Each pads to a power of two."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.product_tiles import add_product
from nnkit.kernels.triton.tiles import FUSING, hardware


def padded(size: int) -> int:
    """A matrix product takes no side below 16."""
    return max(1 << (size - 1).bit_length(), 16)


def product_options(operand: Tensor, warps: int, stages: int) -> dict[str, object]:
    tf32 = operand.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = "tf32" if tf32 and hardware(operand.device).has_tf32 else "ieee"
    return {"PRECISION": precision, "num_warps": warps, "num_stages": stages, **FUSING}


_padded = triton.constexpr_function(padded)


@triton.jit
def part_at(base_ptr: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """Pointers and mask [rows, padded] of the first SIZE channels of rows of WIDTH. A negative row is none."""
    column = tl.arange(0, _padded(SIZE))[None, :]
    return base_ptr + row.to(tl.int64)[:, None] * WIDTH + column, (row >= 0)[:, None] & (column < SIZE)


@triton.jit
def load_parts(base_ptr: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, VALUES: tl.constexpr) -> tl.tuple:
    pointers, mask = part_at(base_ptr, row, WIDTH, VALUES)
    parts = (tl.load(pointers, mask, other=0.0),)
    if WIDTH > VALUES:
        pointers, mask = part_at(base_ptr + VALUES, row, WIDTH, WIDTH - VALUES)
        parts += (tl.load(pointers, mask, other=0.0),)
    return parts


@triton.jit
def products(left: tl.tuple, right: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """Each row of `left` times each of `right`, over the parts that `left` has."""
    total = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
    for i in tl.static_range(len(left)):
        total = add_product(total, left[i], tl.trans(right[i]), PRECISION)
    return total


@triton.jit
def own_heads(HEADS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """With a program for each ROWS heads of a token: the token, the heads, and their rows of [tokens · HEADS] or -1."""
    BLOCKS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token, head = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)
    row = token * HEADS + head
    return token, head, row if HEADS % ROWS == 0 else tl.where(head < HEADS, row, -1)
