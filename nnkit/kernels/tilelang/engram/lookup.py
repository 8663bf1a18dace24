"""engram_lookup, forward. A team takes one lookup."""

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled

_GROUP = 32
_BFLOAT16_INF, _BFLOAT16_NAN = 0x7F80, 0x7FC0


@T.macro
def _bfloat16_bits(code: Expr, scale: Expr) -> Expr:
    """An E4M3 byte times an E8M0 byte, as a signed integer. Not every dialect has these types, or keeps subnormals."""
    exponent = (code >> 3) & 15
    # The size of the product is digits·2^(shift − 136).
    digits, shift = (code & 7) + T.min(exponent, 1) * 8, T.max(exponent, 1) + scale - 1
    bits = filled(1, T.reinterpret(T.cast(digits, "float32"), "int32") >> 16, "int32")
    bits[0] = T.min(bits[0] + (shift - 136) * 128, _BFLOAT16_INF)
    # In eighths of the least subnormal. Ties go to even.
    eighths = digits << T.min(shift, 10)
    if eighths < 1024:
        bits[0] = (eighths + 3 + ((eighths >> 3) & 1)) >> 3
    if (code & 127) == 127 or scale == 255:
        bits[0] = _BFLOAT16_NAN
    return bits[0] - (code & 128) * 256


@T.macro
def _lookup(team: Team, ids: Row, table: Row, scales: Row | None, out: Row, last_row: Expr, width: int) -> None:
    # An id out of range has been reported, and must only not be followed.
    row = T.min(T.max(T.cast(ids[0], "int64"), 0), last_row)
    for column in team.columns(width):
        values = table.load(row * width + column)
        if scales is not None:
            scale = T.cast(scales[row * (width // _GROUP) + column // _GROUP], "int32")
            for cell in T.unroll(team.vector):
                values[0, cell] = T.cast(_bfloat16_bits(T.cast(values[0, cell], "int32"), scale), "float32")
        out.store(column, values)


def lookup_forward(rows: Tensor, table: Tensor, scales: Tensor | None, out: Tensor) -> None:
    if scales is not None:
        table, out = table.view(torch.uint8), out.view(torch.int16)
    (num_rows, width), operands = table.shape, reads(ids=rows) | whole(table=table, scales=scales) | writes(out=out)
    run(_lookup, rows.numel(), Split(width, out.dtype), **operands, last_row=Number(num_rows - 1), width=width)
