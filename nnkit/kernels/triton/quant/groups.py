"""Where a tile's scales lie."""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import own_tile


@triton.jit
def own_scales(
    rows: int, GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_COLUMN: tl.constexpr
) -> tl.tuple:
    """Offsets [ROWS, COLUMNS] in scales [rows, GROUPS], or BY_COLUMN in [GROUPS, rows], and their mask."""
    row, group = own_tile(GROUPS, ROWS, COLUMNS)
    offsets = group.to(tl.int64) * rows + row if BY_COLUMN else row * GROUPS + group
    return offsets, (row < rows) & (group < GROUPS)
