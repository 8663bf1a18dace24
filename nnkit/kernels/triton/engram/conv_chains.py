"""What both directions of engram_conv share: walking along chains of tokens that lie one dilation apart.

A token's taps are its neighbours in its chain, so they stay in registers. Chains run over the flat token axis, and
`links` cuts them at sequences and documents.
Taps are numbered by how many steps back they look, which is the reverse of their order in `weight`.
"""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, load
from triton.language import target_info

# How many numbers forward saves for each token and stream.
STATS = tl.constexpr(8)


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
def unless_masked(values: tl.tensor, links: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """0 for a masked token. A factor of 0 would let its NaN through."""
    return tl.where(links & 1 != 0, values, 0.0) if MASKED else values


@triton.jit
def if_joined(sums: tl.tuple, links: tl.tensor) -> tl.tuple:
    """Three sums that pass between a token and the one before it in its chain, or zeros if there is a cut."""
    joined = links & 2 != 0
    return tl.where(joined, sums[0], 0.0), tl.where(joined, sums[1], 0.0), tl.where(joined, sums[2], 0.0)


@triton.jit
def load_pairs(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`load`, with two instructions for a pair of bfloat16 where the compiler takes three."""
    values = tl.load(pointers, mask, other=0.0)
    if not INTERPRETED and values.dtype == tl.bfloat16 and target_info.is_cuda():
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        values = tl.inline_asm_elementwise(code, "=&r,=r,r", [values], tl.float32, True, 2)
    return values.to(tl.float32)


@triton.jit
def history_row(token: tl.tensor, length: int, DILATION: tl.constexpr) -> tl.tensor:
    """The row of the flat history that an early token's oldest tap sees."""
    return token - token // length * (length - 3 * DILATION)


@triton.jit
def add_history(
    total: tl.tensor,
    oldest_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    links: tl.tensor,
    mask: tl.tensor,
    DILATION: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Add the history's share of the convolution. The history has the norm's weight in it."""
    for tap in tl.static_range(3):
        earlier = load(oldest_ptr + tap * DILATION * CHANNELS, mask & (links & (64 >> tap) != 0))
        total = tl.fma(earlier, load(weight_ptr + tap * CHANNELS, mask), total)
    return total


def taps_first(weight: Tensor) -> Tensor:
    """`weight` as [4, n, d]. Strided loads of the taps would give the whole loop a layout without vectors."""
    return weight.permute(2, 0, 1).contiguous()
