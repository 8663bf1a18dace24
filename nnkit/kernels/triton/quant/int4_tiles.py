"""Launch settings of the INT4 product."""

import bisect
import functools
from typing import NamedTuple

import torch

from nnkit.kernels.triton.tiles import cdiv, hardware, power_of_two


class Int4Tile(NamedTuple):
    """A program multiplies weights [channels, depth] by codes [depth, tokens] in each step."""

    channels: int
    tokens: int
    depth: int
    warps: int = 4
    stages: int = 3
    # Programs that share a tile, each with a part of K.
    splits: int = 1
    # The operands, the result and the groups' scales go through Hopper's copy engine.
    tma: bool = False
    tma_store: bool = False
    tma_scales: bool = False
    # If not 0, this many programs per multiprocessor take turns over the tiles, and load the next while they store.
    persistent: int = 0
    # The tokens are stored in this many pieces, which saves shared memory.
    pieces: int = 1


# A token count takes the tiles of the first of these that holds it, or else of the last.
TOKEN_CLASSES = (16, 32, 64, 256, 512, 1024, 2048)
# Over this many elements, sums of 16 · 16 times the products stay in int32.
_LONGEST_SPLIT = 2**16

# With few tokens the time goes into reading weights. K is split until each multiprocessor has this many programs.
_FEW_PROGRAMS = 2
_FEW = Int4Tile(64, 16, 512, stages=3, tma=True)
_FEW_GROUPED = Int4Tile(64, 16, 256, stages=5, tma=True, tma_scales=True)
# For more tokens: the first tile whose programs reach this many per multiprocessor. Triton waits for each dot with an
# integer result, so it takes two programs on a multiprocessor to keep the tensor cores busy.
_MANY = (
    (3, Int4Tile(128, 128, 128, 4, 4, tma=True, tma_store=True, persistent=2, pieces=4)),
    (1, Int4Tile(128, 128, 128, 4, 4, tma=True, tma_store=True)),
    (1, Int4Tile(64, 128, 256, 4, 3, tma=True, tma_store=True)),
    (0, Int4Tile(64, 64, 256, 4, 4, tma=True, tma_store=True)),
)
# Groups need a second accumulator.
_MANY_GROUPED = Int4Tile(64, 128, 128, 4, 4, tma=True, tma_scales=True)
# This fits in 64 KiB, and suits rows that 16-byte loads cannot read.
_SMALL = Int4Tile(64, 64, 128)


def choose_tile(tokens: int, outputs: int, size: int, group: int, device: torch.device) -> Int4Tile:
    """The tile for weights of [outputs, size] bytes."""
    token_class = TOKEN_CLASSES[min(bisect.bisect_left(TOKEN_CLASSES, tokens), len(TOKEN_CLASSES) - 1)]
    return _class_tile(token_class, outputs, size, group, device)


@functools.cache
def _class_tile(tokens: int, outputs: int, size: int, group: int, device: torch.device) -> Int4Tile:
    multiprocessors, width = hardware(device).multiprocessors, 2 * size

    def programs(tile: Int4Tile) -> int:
        return cdiv(outputs, tile.channels) * cdiv(tokens, tile.tokens)

    if not hardware(device).large_shared_memory or size % 16:
        tile = _SMALL
    elif tokens <= 64:
        tile = _FEW_GROUPED if group else _FEW
    else:
        tile = _MANY_GROUPED if group else next(t for least, t in _MANY if programs(t) >= least * multiprocessors)
    # A step has a dot for each group, unrolled, and each has its own accumulator.
    depth = min(tile.depth, max(power_of_two(width), 32), (4 if tokens <= 64 else 2) * group or tile.depth)
    splits = cdiv(width, _LONGEST_SPLIT)
    if tokens <= 64:
        tile = tile._replace(tokens=tokens)
        # Groups take more arithmetic, so they gain from a split that overfills a little.
        filling = int(_FEW_PROGRAMS * multiprocessors / programs(tile) + (0.5 if group else 0))
        splits = max(splits, min(filling, width // (depth * tile.stages), 8))
        if group == 32 and tile.tma:
            # A step is mostly scaling here. On an H100 this takes 10 to 30% off.
            tile, splits = tile._replace(tma_scales=False), max(splits, min(2 * splits, width // (depth * tile.stages)))
    # A product of a single step has no loop to merge with the turns.
    persistent = tile.persistent if splits == 1 and width > depth else 0
    if outputs % 8:
        tile = tile._replace(tma_store=False, tma_scales=False)
    return tile._replace(depth=depth, splits=splits, persistent=persistent)
