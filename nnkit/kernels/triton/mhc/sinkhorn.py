"""mhc_sinkhorn on logits [T, n, n], in registers. Backward repeats the rounds and keeps only their factors."""

from torch import Tensor

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED, load, store, tile_rows
from nnkit.kernels.triton.launch import jit_kernel
from nnkit.kernels.triton.tiles import Tile, cdiv, power_of_two
from triton.language import target_info


@triton.jit
def matrix_cells(STREAMS: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """The offsets [1, PADDED²] of a padded matrix's cells, and which of them exist.

    Loaded along one axis, a matrix lands in one warp. Along two, its rows would be summed across warps.
    """
    cell = tl.arange(0, PADDED * PADDED)[None, :]
    i, j = cell // PADDED, cell % PADDED
    return cell if PADDED == STREAMS else i * STREAMS + j, (i < STREAMS) & (j < STREAMS)


@triton.jit
def _square(cells: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    return tl.reshape(cells, (cells.shape[0], PADDED, PADDED))


@triton.jit
def _softmax(logits: tl.tensor, real: tl.tensor) -> tl.tensor:
    # Not -inf, which would make a padding row NaN.
    peak = tl.max(tl.where(real, logits, -3.4028234e38), 2, keep_dims=True)
    weights = tl.exp(tl.where(real, logits - peak, -float("inf")))
    return weights / _divisor(weights, real, 0.0, 2)


@triton.jit
def _divisor(comb: tl.tensor, real: tl.tensor, eps: float, AXIS: tl.constexpr) -> tl.tensor:
    return tl.where(real, tl.sum(comb, AXIS, keep_dims=True) + eps, 1.0)


@triton.jit
def _reciprocal(divisor: tl.tensor) -> tl.tensor:
    """Only the first divisor can be subnormal, and a division's care for that would double a round's cost."""
    if not INTERPRETED and target_info.is_cuda():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1)
    else:
        result = 1.0 / divisor
    return result


@triton.jit
def balance(logits: tl.tensor, real: tl.tensor, eps: float, ITERS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    real = _square(real, PADDED)
    comb = tl.where(real, _softmax(_square(logits, PADDED), real) + eps, 0.0)
    comb /= _divisor(comb, real, eps, 1)
    for _ in range(ITERS - 1):
        comb *= _reciprocal(_divisor(comb, real, eps, 2))
        comb *= _reciprocal(_divisor(comb, real, eps, 1))
    return tl.reshape(comb, logits.shape)


@triton.jit
def balance_backward(
    grad: tl.tensor, logits: tl.tensor, real: tl.tensor, eps: float, ITERS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """The gradient of the logits. `grad` must be zero in the padding."""
    grad, real = _square(grad, PADDED), _square(real, PADDED)
    softmax = _softmax(_square(logits, PADDED), real)
    comb = tl.where(real, softmax + eps, 0.0)
    first = _divisor(comb, real, eps, 1)
    comb /= first
    factors = ()
    for step in tl.static_range(2 * ITERS - 2):
        factors += (_reciprocal(_divisor(comb, real, eps, 2 - step % 2)),)
        comb *= factors[step]
    for step in tl.static_range(2 * ITERS - 3, -1, -1):
        grad = (grad - tl.sum(grad * comb, 2 - step % 2, keep_dims=True)) * factors[step]
        # Without abs, the compiler would see the divisor in this, and keep that in a register too.
        comb *= _reciprocal(tl.abs(factors[step]))
    grad = (grad - tl.sum(grad * comb, 1, keep_dims=True)) / first
    return tl.reshape(softmax * (grad - tl.sum(grad * softmax, 2, keep_dims=True)), logits.shape)


@jit_kernel(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["logits_ptr", "grad_ptr", "out_ptr"])
def _sinkhorn(
    logits_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: int,
    eps: float,
    ITERS: tl.constexpr,
    STREAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tile_rows(tl.program_id(0), ROWS)
    cell, real = matrix_cells(STREAMS, COLUMNS)
    at, mask = token * (STREAMS * STREAMS) + cell, (token < tokens) & real
    logits = load(logits_ptr + at, mask)
    if grad_ptr is None:
        store(out_ptr + at, balance(logits, real, eps, ITERS, COLUMNS), mask)
    else:
        store(out_ptr + at, balance_backward(load(grad_ptr + at, mask), logits, real, eps, ITERS, COLUMNS), mask)


def matrix_tile(streams: int) -> Tile:
    """One cell a thread where a matrix fits a warp, since the rounds are a chain of latencies."""
    padded = power_of_two(streams)
    return Tile(max(128 // padded**2, 4), padded)


def sinkhorn_backward(logits: Tensor, grad: Tensor | None, iters: int, eps: float, out: Tensor) -> None:
    streams = logits.shape[-1]
    tokens, tile = logits.numel() // streams**2, matrix_tile(streams)
    _sinkhorn[(cdiv(tokens, tile.rows),)](logits, grad, out, tokens, eps, iters, streams, **tile.options())


def sinkhorn_forward(logits: Tensor, iters: int, eps: float, out: Tensor) -> None:
    sinkhorn_backward(logits, None, iters, eps, out)
