"""What the matrix products share: their launch settings, the order of their tiles, and a result in pieces."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, narrow
from nnkit.kernels.triton.tiles import FUSING, hardware


class ProductTile(NamedTuple):
    """A program multiplies [rows, depth] by [depth, columns] in each step."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    # Neighbouring programs take this many row tiles at the same columns, and share the other operand in L2.
    group: int = 1
    # Operands and results that are not gathered go through Hopper's copy engine.
    tma: bool = False
    # For the products with a plain epilogue: one program per multiprocessor takes turns over the tiles, and loads
    # its next while it stores. It stores the columns in `pieces`, so that both fit in shared memory.
    persistent: bool = False
    pieces: int = 1

    def options(self, operand: Tensor) -> dict[str, Any]:
        tf32 = operand.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "PRECISION": "tf32" if tf32 and hardware(operand.device).has_tf32 else "ieee",
            "num_warps": self.warps,
            "num_stages": self.stages,
            **FUSING,
        }

    def turn_options(self, operand: Tensor) -> dict[str, Any]:
        return self.options(operand) | {"GROUP": self.group, "PERSISTENT": self.persistent, "PIECES": self.pieces}

    def grid(self, tiles: int, device: torch.device) -> tuple[int]:
        return (min(tiles, hardware(device).multiprocessors) if self.persistent else tiles,)


@triton.constexpr_function
def element_type(dtype: tl.dtype) -> tl.dtype:
    """What a pointer or a descriptor of this dtype holds."""
    return dtype.element_ty if dtype.is_ptr() else dtype


@triton.jit
def tile_at(work: tl.tensor, tiles: tl.tensor, BLOCKS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """The row tile and column block that come `work`-th, when GROUP row tiles pass each block together."""
    lowest = work // (GROUP * BLOCKS) * GROUP
    height = tl.minimum(tiles - lowest, GROUP)
    within = work % (GROUP * BLOCKS)
    return lowest + within % height, within // height


@triton.jit
def own_turns(total: tl.tensor) -> tl.tensor:
    """How many of `total` tiles fall to this program."""
    return tl.cdiv(total - tl.program_id(0), tl.num_programs(0))


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + left @ right, in left's dtype."""
    if right.dtype != left.dtype:
        right = narrow(right.to(tl.float32), left.dtype)
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def pieces_of(tile: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """A tile's columns in a power of two of equal runs."""
    if PIECES == 1:
        pieces = (tile,)
    else:
        left, right = halves(tile)
        pieces = pieces_of(left, PIECES // 2) + pieces_of(right, PIECES // 2)
    return pieces
