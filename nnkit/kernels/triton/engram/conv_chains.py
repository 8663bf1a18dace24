"""What both directions of engram_conv share: walking along chains of tokens that lie one dilation apart.

A token's taps are its neighbours in its chain, so they stay in registers. Chains run over the flat token axis, and
`links` cuts them at sequences and documents. A tile is [chains, streams, columns].
Taps are numbered by how many steps back they look, which is the reverse of their order in `weight`.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import load
from nnkit.kernels.triton.tiles import Tile, cdiv, hardware, loop_count, power_of_two

# The smallest `links` of a token that sees the history.
SEES_HISTORY = tl.constexpr(16)


@triton.jit
def own_chains(
    steps: int, DILATION: tl.constexpr, PADDED_STREAMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The first token of each of this program's chains, and its stream and column numbers."""
    chain = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    return chain // DILATION * DILATION * steps + chain % DILATION, tl.arange(0, PADDED_STREAMS)[None, :, None], column


@triton.jit
def normed_taps(
    norm_weight_ptr: tl.tensor, weight_ptr: tl.tensor, channel: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    """The four taps, each times the norm's weight."""
    norm_weight, taps = load(norm_weight_ptr + channel, mask), ()
    for back in tl.static_range(4):
        taps += (norm_weight * load(weight_ptr + (3 - back) * CHANNELS + channel, mask),)
    return taps


@triton.jit
def scaled_value(scale: tl.tensor, value: tl.tensor) -> tl.tensor:
    """s·v. A masked token's scale is 0, and its value may be NaN."""
    return tl.where(scale == 0, 0.0, scale * value)


@triton.jit
def from_history(
    history_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    links: tl.tensor,
    token: tl.tensor,
    length: int,
    channel: tl.tensor,
    mask: tl.tensor,
    DILATION: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """The history's share of the convolution, and what taps 1 to 3 see of it. It has the norm's weight in it."""
    sequence = token // length
    row = (sequence + 1) * (3 * DILATION) + token - sequence * length
    total, seen = 0.0, ()
    for back in tl.static_range(1, 4):
        earlier = load(history_ptr + (row - back * DILATION) * CHANNELS + channel, mask & (links & (8 << back) != 0))
        total = earlier * load(weight_ptr + (3 - back) * CHANNELS + channel, mask) + total
        seen += (earlier,)
    return total, seen


def taps_first(weight: Tensor) -> Tensor:
    """`weight` as [4, n, d]. Strided loads of the taps would give the whole loop a layout without vectors."""
    return weight.permute(2, 0, 1).contiguous()


def chain_tile(x: Tensor, tile: Tile) -> Tile:
    """`tile`, which is for 4 streams, fitted to x."""
    streams, width = power_of_two(x.shape[-2]), max(power_of_two(x.shape[-1]), 16)
    if x.device.type == "cpu":
        # The interpreter's time follows the number of steps, not their size.
        return Tile(16, min(width, 4096)) if width < 4096 else Tile(4, 4096)
    return tile._replace(columns=min(tile.columns * 4 // streams, width))


def share_chains(x: Tensor, dilation: int, tile: Tile) -> tuple[tuple[int, int], Any]:
    """The grid of (column blocks, groups of chains) that fills the device once, and the tokens of each chain."""
    blocks, depth = cdiv(x.shape[-1], tile.columns), max(cdiv(x.shape[:-2].numel(), dilation), 1)
    slots = hardware(x.device).multiprocessors * tile.occupancy
    steps = cdiv(depth, max(slots // blocks * tile.rows // dilation, 1))
    return (blocks, cdiv(cdiv(depth, steps) * dilation, tile.rows)), loop_count(steps)
