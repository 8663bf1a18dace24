"""Launch settings of the experts' products."""

import functools
from typing import NamedTuple

import torch

from nnkit.kernels.triton.product_tiles import ProductTile
from nnkit.kernels.triton.tiles import hardware, power_of_two


class Tiles(NamedTuple):
    """A tile for each product. The first four share a table of row tiles, so their `rows` are equal."""

    # Half of its columns are the gate's.
    up: ProductTile
    down: ProductTile
    grad_hidden: ProductTile
    grad_x: ProductTile
    grad_gate_up: ProductTile
    grad_down: ProductTile


_LARGE = ProductTile(128, 256, 64, 8, 4, group=8)
# On an H100 this beats torch's grouped_mm.
_PLAIN = _LARGE._replace(tma=True, persistent=True, pieces=2)
# Two of these fit on a multiprocessor, so one's long epilogue runs during the other's product.
_PAIRED = ProductTile(128, 128, 64, group=8, tma=True)
# With a gathered operand, four stages and two pieces take up to 18% longer.
_OUTER = _PLAIN._replace(stages=3, pieces=1)
HOPPER = Tiles(_LARGE, _PLAIN, _PAIRED, _PLAIN, _OUTER, _OUTER)
# These fit in 64 KiB. The second is for float32, and for rows that 16-byte loads cannot read.
_MEDIUM = ProductTile(128, 128, 32, 8, group=8, pieces=2)
_SMALL = ProductTile(64, 64, 16, group=8)

# Up to this many tokens, the time goes into reading weights: narrow tiles make enough programs, and deep ones
# keep enough bytes in flight. Each program looks through every slot, which bounds top_k.
FEW_TOKENS = 64
FEW_TOP_K = 16
_FEW = ProductTile(16, 64, 128, stages=4)


def _fitted(tile: ProductTile, columns: int, depth: int | None) -> ProductTile:
    """`tile`, no wider than a product needs. One of a single step has no loop to merge with the turns."""
    persistent = tile.persistent and (depth is None or depth > tile.depth)
    return tile._replace(columns=min(tile.columns, max(power_of_two(columns), 64)), persistent=persistent)


@functools.cache
def many_token_tiles(width: int, size: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    if dtype == torch.float32 or width % 8 or size % 8:
        tiles = Tiles(*[_SMALL] * 6)
    else:
        tiles = HOPPER if hardware(device).large_shared_memory else Tiles(*[_MEDIUM] * 6)
    columns, depths = (2 * size, width, size, width, 2 * size, size), (width, size, width, 2 * size, None, None)
    return Tiles(*map(_fitted, tiles, columns, depths))


@functools.cache
def few_token_tile(width: int, size: int, itemsize: int, device: torch.device) -> ProductTile:
    """The tile of both forward products, for weights of `itemsize` bytes."""
    shrink = 4 if width % 8 or size % 8 else itemsize // 2 * (1 if hardware(device).large_shared_memory else 2)
    return _FEW._replace(depth=_FEW.depth // shrink)
