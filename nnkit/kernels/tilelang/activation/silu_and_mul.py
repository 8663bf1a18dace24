"""silu_and_mul in both directions, and scaled_silu_and_mul. The experts also give each row a weight."""

import math

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled, magnitude, sigmoid

# The float32 bits of 2⁻⁶, 448 and infinity.
_E4M3_TINY, _E4M3_MAX, _INFINITY = 0x3C800000, 0x43E00000, 0x7F800000


def _clamped(gate: Expr, up: Expr, limit: Expr) -> tuple[Expr, Expr]:
    """By comparisons, since a minimum would lose a NaN."""
    return T.Select(gate > limit, limit, gate), T.Select(up > limit, limit, T.Select(up < -limit, -limit, up))


def _unless_clamped(value: Expr, limit: Expr, grad: Expr) -> Expr:
    """As with torch's clamp, a NaN gets no gradient either. An infinite limit is none."""
    return T.Select((value <= limit) | (limit > torch.finfo(torch.float32).max), grad, 0.0)


@T.macro
def _e4m3_code(value: Expr) -> Expr:
    """The byte of the nearest FP8 value, with ties to even. The cpu dialect has no such type."""
    # The bits are compared, because TileLang simplifies a chain of comparisons of floats as if there were no NaN.
    bits, sign = T.reinterpret(value, "int32") & (2**31 - 1), (T.reinterpret(value, "int32") >> 24) & 0x80
    code = filled(1, T.Select(bits > _INFINITY, 0x7F, 0x7E), "int32")
    if bits < _E4M3_TINY:
        # From 2¹⁴ up, float32 is spaced as FP8's subnormals are.
        lifted = magnitude(value) + 2.0**14
        code[0] = T.reinterpret(lifted, "int32") & 0xF
    elif bits < _E4M3_MAX:
        # 20 bits of mantissa go, and the exponent's bias falls from 127 to 7.
        code[0] = ((bits + (2**19 - 1) + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    return T.cast(code[0] | sign, "float32")


@T.macro
def _silu_and_mul_forward(
    team: Team, x: Row, out: Row, weight: Row | None, scale_tensor: Row | None, scale: Expr, limit: Expr, width: int
) -> None:
    gain = weight[0] if weight is not None else 1.0 / (scale if scale_tensor is None else scale_tensor[0])
    for column in team.columns(width):
        halves, values = x.load(column, 2, width), team.empty()
        for cell in T.unroll(team.vector):
            gate, up = _clamped(halves[0, cell], halves[1, cell], limit)
            value = gate * sigmoid(gate) * up * gain
            values[0, cell] = _e4m3_code(value) if out.dtype == "uint8" else value
        out.store(column, values)


@T.macro
def _silu_and_mul_backward(
    team: Team, x: Row, grad: Row, grad_x: Row, weight: Row | None, grad_weight: Row | None, limit: Expr, width: int
) -> None:
    dot = filled(1)
    for column in team.columns(width):
        halves, grads, for_x = x.load(column, 2, width), grad.load(column), team.empty(2)
        for cell in T.unroll(team.vector):
            gate, up = _clamped(halves[0, cell], halves[1, cell], limit)
            opening = sigmoid(gate)
            if weight is not None:
                dot[0] += grads[0, cell] * (gate * opening * up)
                grads[0, cell] *= weight[0]
            slope = opening * (1.0 + gate * (1.0 - opening))
            for_x[0, cell] = _unless_clamped(halves[0, cell], limit, grads[0, cell] * up * slope)
            for_x[1, cell] = _unless_clamped(magnitude(halves[1, cell]), limit, grads[0, cell] * (gate * opening))
        grad_x.store(column, for_x, width)
    if grad_weight is not None:
        team.sum(dot)
        if team.lane == 0:
            grad_weight[0] = dot[0]


def _is_unreachable(x: Tensor, other: Tensor) -> bool:
    """The cpu dialect has no 16-bit floats. An op declines such inputs, but `out_dtype` may still ask for them."""
    return x.is_cpu and x.dtype == torch.float32 and other.itemsize == 2


def silu_and_mul_forward(
    x: Tensor,
    limit: float | None,
    scale_tensor: Tensor | None,
    scale: float | None,
    dtype: torch.dtype,
    out: Tensor,
    weight: Tensor | None = None,
) -> None:
    rows, width = out.shape[:-1].numel(), out.shape[-1]
    wide = out.new_empty(out.shape, dtype=x.dtype) if _is_unreachable(x, out) else out
    written = wide.view(torch.uint8) if dtype == torch.float8_e4m3fn else wide
    operands = reads(x=x, weight=weight) | writes(out=written) | whole(scale_tensor=scale_tensor)
    numbers = {"scale": scale or 1.0, "limit": limit or math.inf}
    run(_silu_and_mul_forward, rows, Split(width, x.dtype), **operands, **numbers, width=width)
    if wide is not out:
        out.copy_(wide)


def silu_and_mul_backward(
    x: Tensor,
    grad: Tensor,
    limit: float | None,
    grad_x: Tensor,
    weight: Tensor | None = None,
    grad_weight: Tensor | None = None,
) -> None:
    rows, width = grad.shape[:-1].numel(), grad.shape[-1]
    operands = reads(x=x, grad=grad.float() if _is_unreachable(x, grad) else grad, weight=weight)
    operands |= writes(grad_x=grad_x, grad_weight=grad_weight)
    run(_silu_and_mul_backward, rows, Split(width, x.dtype), **operands, limit=limit or math.inf, width=width)
