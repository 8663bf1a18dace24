"""Launch settings of the experts' products."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit.kernels.triton.launch import hardware, power_of_two


class ProductTile(NamedTuple):
    """A program multiplies [rows, depth] by [depth, columns] in each step."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    # The epilogue takes the columns in this many pieces, which spares registers and shared memory.
    pieces: int = 1
    # Neighbouring programs take this many row tiles at the same columns, and share the other operand in L2.
    group: int = 1
    # Programs per multiprocessor that take turns over the tiles, each loading its next during an epilogue.
    # With 0, every tile has its own program.
    resident: int = 0
    # What goes through Hopper's copy engine. Gathered rows cannot.
    tma_loads: bool = False
    tma_stores: bool = False
    # Copy the tokens into sorted rows first, and gather nothing in the product's loads.
    spread: bool = False
    # Use torch's grouped_mm where it takes the operands.
    library: bool = False
    # For the activation's backward: rows per step of a pipelined epilogue. With 0 it works from registers, in pieces.
    strip: int = 0
    # A cap per thread, so that two programs fit on a multiprocessor.
    registers: int | None = None

    def options(self, operand: Tensor) -> dict[str, Any]:
        tf32 = operand.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        options = {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "PIECES": self.pieces,
            "GROUP": self.group,
            "PERSISTENT": self.resident > 0,
            "PRECISION": "tf32" if tf32 and hardware(operand.device).has_tf32 else "ieee",
            "num_warps": self.warps,
            "num_stages": self.stages,
            "enable_fp_fusion": True,
        }
        return options | {"maxnreg": self.registers} if self.registers else options

    def grid(self, tiles: int, device: torch.device) -> tuple[int]:
        return (min(tiles, self.resident * hardware(device).multiprocessors) if self.resident else tiles,)


class Tiles(NamedTuple):
    """A tile for each product. The first four share a table of row tiles, so their `rows` are equal."""

    # Half of its columns are the gate's.
    up: ProductTile
    down: ProductTile
    grad_hidden: ProductTile
    grad_x: ProductTile
    grad_gate_up: ProductTile
    grad_down: ProductTile


_LARGE = ProductTile(128, 256, 64, 8, 4, pieces=2, group=8, resident=1, tma_loads=True, tma_stores=True)
HOPPER = Tiles(
    up=_LARGE._replace(pieces=1),
    down=_LARGE,
    # Its epilogue moves five values for each that it sums, so a second program multiplies meanwhile.
    grad_hidden=ProductTile(128, 128, 64, 4, 3, group=8, tma_loads=True, spread=True, strip=16),
    grad_x=_LARGE,
    grad_gate_up=_LARGE._replace(spread=True),
    grad_down=_LARGE._replace(spread=True),
)
# These fit in 64 KiB. The second is for float32, and for rows that 16-byte loads cannot read.
_MEDIUM = ProductTile(128, 128, 32, 8, pieces=2, group=8, spread=True, strip=16)
_SMALL = ProductTile(64, 64, 16, group=8, spread=True, strip=16)

# Up to this many tokens, the time goes into reading weights: narrow tiles make enough programs, and deep ones
# keep enough bytes in flight. Each program looks through every slot, which bounds top_k.
FEW_TOKENS = 64
FEW_TOP_K = 16
FEW_UP = ProductTile(16, 64, 128, stages=4)
FEW_DOWN = ProductTile(16, 64, 128, stages=4)


def _fitted(tile: ProductTile, columns: int, depth: int | None) -> ProductTile:
    """`tile`, no wider than a product needs. One of a single step has no loop to merge with the turns."""
    resident = 0 if depth and depth <= tile.depth else tile.resident
    return tile._replace(columns=min(tile.columns, max(power_of_two(columns), 64)), resident=resident)


@functools.cache
def many_token_tiles(width: int, size: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    if dtype == torch.float32 or width % 8 or size % 8:
        tiles = Tiles(*[_SMALL] * 6)
    else:
        tiles = HOPPER if hardware(device).roomy else Tiles(*[_MEDIUM] * 6)
    if tiles is not HOPPER:
        tiles = tiles._replace(up=tiles.up._replace(spread=False))
    columns, depths = (2 * size, width, size, width, width, size), (width, size, width, 2 * size, None, None)
    return Tiles(*map(_fitted, tiles, columns, depths))


@functools.cache
def few_token_tiles(width: int, size: int, itemsize: int, device: torch.device) -> tuple[ProductTile, ProductTile]:
    """Tiles of the two forward products, for weights of `itemsize` bytes."""
    if width % 8 or size % 8:
        return FEW_UP._replace(depth=32), FEW_DOWN._replace(depth=32)
    shrink = itemsize // 2 * (1 if hardware(device).roomy else 2)
    return FEW_UP._replace(depth=FEW_UP.depth // shrink), FEW_DOWN._replace(depth=FEW_DOWN.depth // shrink)
