"""The maximum of every GROUP neighbours of a row: the one pass that reads the whole input."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, from_order_key, narrow, order_key
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.window import Rows, last_vector, load_vectors, open_window, row_range
from nnkit.kernels.triton.tiles import FUSING, cdiv

# Vectors of 16 bytes per program, and warps to share them.
_VECTORS, _OPTIONS = 1024, {"num_warps": 8, **FUSING}


@triton.jit
def _floats(words: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    values = ()
    for i in tl.static_range(4):
        if tl.float32 == DTYPE:
            values += (words[i].to(tl.float32, bitcast=True),)
        elif tl.bfloat16 == DTYPE:
            values += ((words[i] << 16).to(tl.float32, bitcast=True), (words[i] & -65536).to(tl.float32, bitcast=True))
        else:
            for half in tl.static_range(2):
                values += ((words[i] >> 16 * half).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32),)
    return values


@triton.jit
def _larger(peak: tl.tensor, value: tl.tensor, SKIP_NAN: tl.constexpr) -> tl.tensor:
    return tl.where(value > peak, value, peak) if SKIP_NAN else tl.maximum(peak, value, tl.PropagateNan.ALL)


@jit_kernel(do_not_specialize=["shift", "stride", "length", "eights", "tiles"])
def _group_maxima(
    input_ptr: tl.tensor,
    shift: int,
    stride: tl.int64,
    length: int,
    begin_ptr: tl.tensor,
    end_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    eights: int,
    tiles: int,
    GROUP: tl.constexpr,
    SKIP_NAN: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    PLACES: tl.constexpr = VECTORS * 128 // BITS
    await_inputs()
    row, tile = tl.full((1, 1), tl.program_id(0) // tiles, tl.int64), tl.program_id(0) % tiles
    begin, end = row_range(begin_ptr, end_ptr, row, length)
    window = open_window(input_ptr, shift + row * stride, begin, end)
    _, lead, stop = window
    start = tile * PLACES + tl.arange(0, VECTORS)[None, :] * (128 // BITS)
    values = _floats(load_vectors(window, last_vector(window, BITS), start, BITS), DTYPE)

    peak = tl.full(start.shape, -float("inf"), tl.float32)
    if tl.max(tl.maximum(lead - tile * PLACES, (tile + 1) * PLACES - stop)) > 0:
        for i in tl.static_range(len(values)):
            inside = (start + i >= lead) & (start + i < stop)
            peak = _larger(peak, tl.where(inside, values[i], -float("inf")), SKIP_NAN)
    else:
        for i in tl.static_range(len(values)):
            peak = _larger(peak, values[i], SKIP_NAN)
    # A NaN ranks above everything, so that its group is chosen and the last selection sees it.
    key = tl.where(peak == peak, order_key(peak), 0x7FC00000)
    key = tl.max(tl.reshape(key, (1, PLACES // GROUP, GROUP * BITS // 128)), 2)
    group = tile * (PLACES // GROUP) + tl.arange(0, PLACES // GROUP)[None, :]
    tl.store(maxima_ptr + row * eights * 8 + group, narrow(from_order_key(key), DTYPE), group < eights * 8)


def group_maxima(rows: Rows, begin: Tensor | None, end: Tensor | None, group: int, skip_nan: bool) -> Rows:
    """The maxima of the rows' windows. A group without entries gives -inf."""
    # Whole eights keep the rows of maxima aligned.
    eights = cdiv(rows.places, 8 * group)
    maxima = rows.base.new_empty(rows.height, 8 * eights)
    tiles = cdiv(eights * group * maxima.element_size(), 2 * _VECTORS)
    _group_maxima[(rows.height * tiles,)](
        *rows[:4], begin, end, maxima, eights, tiles, group, skip_nan, _VECTORS, **_OPTIONS
    )
    return Rows(maxima, 0, 8 * eights, 8 * eights, rows.height)
