"""The sampler's first pass over long rows, with a program for each piece of a row.

The pieces depend on the vocabulary alone, so a row's sums keep their order in any batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import await_inputs, store
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.selection.cuts import mass
from nnkit.kernels.triton.selection.request import Request, as_heat, setting
from nnkit.kernels.triton.selection.select import Groups
from nnkit.kernels.triton.selection.window import Rows
from nnkit.kernels.triton.tiles import FUSING, cdiv, power_of_two

# The fewest logits in a piece, and those of each warp.
_PIECE, _PER_WARP = 2048, 512
_MOST_PIECES, _SAMPLES = 256, 4096


class Summary(NamedTuple):
    """`pieces` [rows, 3, pieces] has each one's peak, and its mass over the peak's at the row's temperature and at 1.

    `samples` [rows, n] has one logit in every `spacing`.
    """

    pieces: Tensor
    columns: int
    samples: Tensor | None
    spacing: int
    groups: Groups | None

    def constants(self) -> dict[str, int]:
        return {"PIECES": power_of_two(self.pieces.shape[2]), "COLUMNS": self.columns} | FUSING


@triton.jit
def load_piece(row_ptr: tl.tensor, column: tl.tensor, width: int) -> tl.tensor:
    """As float32, with -inf for NaN and beyond the row."""
    logit = tl.load(row_ptr + column, column < width, other=-float("inf")).to(tl.float32)
    return tl.where(logit == logit, logit, -float("inf"))


@triton.jit
def load_summary(
    pieces_ptr: tl.tensor, row: tl.tensor, pieces: int, coldness: tl.tensor, PLAIN: tl.constexpr, PIECES: tl.constexpr
) -> tl.tuple:
    """A row's shape, and its pieces' peaks and masses [PIECES]: at the row's temperature, or if PLAIN at 1."""
    piece = tl.arange(0, PIECES)
    at, exists = pieces_ptr + row * 3 * pieces + piece, piece < pieces
    peaks, sums = tl.load(at, exists, other=-float("inf")), tl.load(at + (2 if PLAIN else 1) * pieces, exists)
    shape = (tl.max(peaks), coldness)
    return shape, peaks, tl.where(peaks > -float("inf"), sums * mass(peaks, shape), 0.0)


@jit_kernel(do_not_specialize=["pieces", "groups"])
def _summarize(
    logits_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    temperature: float,
    pieces_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    width: int,
    stride: tl.int64,
    pieces: int,
    groups: int,
    TEMPERED: tl.constexpr,
    PLAIN: tl.constexpr,
    SPACING: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs()
    row, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    row_ptr, at = logits_ptr + row * stride, pieces_ptr + row * 3 * pieces + piece
    heat = as_heat(setting(temperatures_ptr, temperature, row))
    logit = load_piece(row_ptr, piece * COLUMNS + tl.arange(0, COLUMNS), width)
    if samples_ptr is not None:
        slot = piece * (COLUMNS // SPACING) + tl.arange(0, COLUMNS // SPACING)
        # A scrambled place in each stretch, so that no period in the vocabulary skews the sample.
        place = (slot * 40503 % 32749 * (slot + 25173)) >> 11 & SPACING - 1
        sample = load_piece(row_ptr, slot * SPACING + place, width)
        store(samples_ptr + row * pieces * (COLUMNS // SPACING) + slot, sample, None)
    if maxima_ptr is not None:
        group = piece * (COLUMNS // GROUP) + tl.arange(0, COLUMNS // GROUP)
        # Adding 0 turns -0 into 0.
        maxima = tl.max(tl.reshape(logit, (COLUMNS // GROUP, GROUP)), 1) + 0.0
        store(maxima_ptr + row * groups + group, maxima, group < groups)
    peak = tl.max(logit)
    tl.store(at, peak)
    if TEMPERED:
        tl.store(at + pieces, tl.sum(mass(logit, (peak, tl.div_rn(1.0, heat)))))
    if PLAIN:
        tl.store(at + 2 * pieces, tl.sum(mass(logit, (peak, 1.0))))


def piece_warps(columns: int) -> int:
    return max(columns // _PER_WARP, 1)


def summarize(rows: Tensor, request: Request, group: int, *, tempered: bool, plain: bool, sampled: bool) -> Summary:
    """With a `group` size, it also finds the maxima that a selection would."""
    count, width = rows.shape
    columns = max(_PIECE, power_of_two(width) // _MOST_PIECES)
    pieces, spacing = cdiv(width, columns), max(power_of_two(width) // _SAMPLES, 4)
    found = rows.new_empty((count, 3, pieces), dtype=torch.float32)
    samples = rows.new_empty(count, pieces * columns // spacing) if sampled else None
    length = group and 8 * cdiv(width, 8 * group)
    maxima = rows.new_empty(count, length) if group else None
    pointers = (rows, request.temperatures, request.temperature, found, samples, maxima)
    constants = (tempered, plain, spacing, group, columns)
    _summarize[(count * pieces,)](
        *pointers, width, rows.stride(0), pieces, length, *constants, num_warps=piece_warps(columns), **FUSING
    )
    groups = None if maxima is None else Groups(None, group, Rows(maxima, 0, length, length, count))
    return Summary(found, columns, samples, spacing, groups)
