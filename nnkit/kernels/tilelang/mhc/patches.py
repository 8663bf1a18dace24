"""Cuts the products with fn into patches: a few tokens by some columns, whose sums a thread keeps in registers.

A kernel's row is a patch, and it reaches its operands in device memory.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.plan import WARP, Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team

# So many rows in a run take the same part of fn, which they then find in the cache.
_NEIGHBOURS = 8
_MOST_MIXES = 12
# The columns of a patch in backward: one vector for each thread of a CUDA warp.
COLUMNS = 128
# Half the registers of a CUDA thread, when two programs share a multiprocessor.
_MOST_SUMS = 64


def mixes_at_once(mixes: int) -> int:
    return max(count for count in range(1, _MOST_MIXES + 1) if mixes % count == 0)


def tokens_at_once(x: Tensor, sums_per_token: int) -> int:
    """Each load of fn serves so many. An Ascend thread has few registers."""
    return min(_MOST_SUMS // sums_per_token, 8) if x.device.type == "cuda" else 2


def along_fn(width: int) -> Split:
    """A warp to a patch. Its vectors are float32 ones, since fn makes most of the loads."""
    return Split(width, torch.float32, WARP, resident=2)


def count_patches(tokens: int, tile: int, parts: int) -> int:
    return -(-tokens // (tile * _NEIGHBOURS)) * _NEIGHBOURS * parts


@dataclass
class Patch:
    """`tile` of the `tokens` from `first` on, and one `part` of the work on each."""

    first: Expr
    part: Expr
    tokens: Expr
    tile: int

    def has(self, at: Expr) -> Expr:
        return self.first + at < self.tokens

    def token(self, at: Expr) -> Expr:
        """Past the end it is the last one again, so that loads need no mask."""
        return T.min(self.first + at, self.tokens - 1)

    def load(self, operand: Row, width: int, column: Expr, length: int = 0) -> Local:
        """For each token, `length` elements or a vector from `column` on, of an operand [T, width]."""
        return operand.gather(lambda at: self.token(at) * width + column, self.tile, length)


@T.macro
def own_patch(team: Team, tokens: Expr, tile: int, parts: int) -> Patch:
    first = (T.truncdiv(team.row, _NEIGHBOURS * parts) * _NEIGHBOURS + T.truncmod(team.row, _NEIGHBOURS)) * tile
    part = T.cast(T.truncmod(T.truncdiv(team.row, _NEIGHBOURS), parts), "int32")
    return Patch(first, part, tokens, tile)
