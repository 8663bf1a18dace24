"""mhc_sinkhorn on logits [T, n, n], a thread for each token. Backward repeats the rounds, and keeps their divisors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import Number, reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled


def _cell(line: Expr, at: Expr, streams: int, along_rows: bool) -> Expr:
    return line * streams + at if along_rows else at * streams + line


@T.macro
def _softmax(logits: Row | Local, comb: Local, offset: Expr, streams: int) -> None:
    peak, total = filled(1), filled(1)
    for i in T.unroll(streams):
        peak[0], total[0] = logits[i * streams], 0.0
        for j in T.unroll(streams):
            peak[0] = T.max(peak[0], logits[i * streams + j])
        for j in T.unroll(streams):
            comb[i * streams + j] = T.exp(logits[i * streams + j] - peak[0])
            total[0] += comb[i * streams + j]
        for j in T.unroll(streams):
            comb[i * streams + j] = comb[i * streams + j] / total[0] + offset


@T.macro
def _normalise(comb: Local, keep: Any, step: Expr, eps: Expr, streams: int, along_rows: bool) -> None:
    total = filled(1)
    for line in T.unroll(streams):
        total[0] = 0.0
        for at in T.unroll(streams):
            total[0] += comb[_cell(line, at, streams, along_rows)]
        total[0] += eps
        if keep is not None:
            keep.divisors[keep.at(step * streams + line)] = total[0]
        for at in T.unroll(streams):
            comb[_cell(line, at, streams, along_rows)] /= total[0]


@T.macro
def _undo(comb: Local, grads: Local, keep: Any, step: Expr, streams: int, along_rows: bool) -> None:
    """Takes both back through one normalisation."""
    dot, divisor = filled(1), filled(1)
    for line in T.unroll(streams):
        dot[0], divisor[0] = 0.0, keep.divisors[keep.at(step * streams + line)]
        for at in T.unroll(streams):
            dot[0] += grads[_cell(line, at, streams, along_rows)] * comb[_cell(line, at, streams, along_rows)]
        for at in T.unroll(streams):
            cell = _cell(line, at, streams, along_rows)
            grads[cell] = (grads[cell] - dot[0]) / divisor[0]
            comb[cell] *= divisor[0]


@T.macro
def balance(logits: Row | Local, keep: Any, iters: Expr, eps: Expr, streams: int) -> Local:
    comb = T.alloc_local((streams * streams,), "float32")
    _softmax(logits, comb, eps, streams)
    _normalise(comb, keep, 0, eps, streams, False)
    for turn in T.serial(T.cast(iters, "int32") - 1):
        _normalise(comb, keep, 2 * turn + 1, eps, streams, True)
        _normalise(comb, keep, 2 * turn + 2, eps, streams, False)
    return comb


class _Kept(NamedTuple):
    """The divisors [(2·iters − 1)·n, T], in device memory: a thread's stack is too small for 64 rounds."""

    divisors: Row
    tokens: Expr

    def at(self, number: Expr) -> Expr:
        return T.cast(number, "int64") * self.tokens + self.divisors.team.row


@T.macro
def balance_backward(
    logits: Row | Local, grad: Row, divisors: Row, tokens: Expr, iters: Expr, eps: Expr, streams: int
) -> Local:
    keep = _Kept(divisors, tokens)
    comb, grads, dot = balance(logits, keep, iters, eps, streams), filled(streams * streams), filled(1)
    for cell in T.unroll(streams * streams):
        grads[cell] = grad[cell]
    last = T.cast(iters, "int32") - 1
    for turn in T.serial(last):
        _undo(comb, grads, keep, 2 * (last - turn), streams, False)
        _undo(comb, grads, keep, 2 * (last - turn) - 1, streams, True)
    _undo(comb, grads, keep, 0, streams, False)
    # Anew, because taking eps off again would cancel.
    _softmax(logits, comb, 0.0, streams)
    for i in T.unroll(streams):
        dot[0] = 0.0
        for j in T.unroll(streams):
            dot[0] += grads[i * streams + j] * comb[i * streams + j]
        for j in T.unroll(streams):
            grads[i * streams + j] = comb[i * streams + j] * (grads[i * streams + j] - dot[0])
    return grads


def backward_rounds(like: Tensor, tokens: int, streams: int, iters: int, eps: float) -> dict[str, Any]:
    """The arguments that a kernel hands on to `balance_backward`."""
    divisors = like.new_empty((2 * iters - 1) * streams, tokens, dtype=torch.float32)
    return whole(divisors=divisors) | {"tokens": Number(tokens), "iters": Number(iters), "eps": eps}


@T.macro
def _sinkhorn_forward(team: Team, logits: Row, out: Row, iters: Expr, eps: Expr, streams: int) -> None:
    comb = balance(logits, None, iters, eps, streams)
    for cell in T.unroll(streams * streams):
        out[cell] = comb[cell]


@T.macro
def _sinkhorn_backward(team: Team, logits: Row, grad: Row, out: Row, streams: int, **rounds: Any) -> None:
    grads = balance_backward(logits, grad, **rounds, streams=streams)
    for cell in T.unroll(streams * streams):
        out[cell] = grads[cell]


def sinkhorn_forward(logits: Tensor, iters: int, eps: float, out: Tensor) -> None:
    operands, tokens = reads(logits=logits) | writes(out=out), logits.shape[:-2].numel()
    run(_sinkhorn_forward, tokens, Split(), **operands, iters=Number(iters), eps=eps, streams=logits.shape[-1])


def sinkhorn_backward(logits: Tensor, grad: Tensor, iters: int, eps: float, out: Tensor) -> None:
    tokens, streams = logits.shape[:-2].numel(), logits.shape[-1]
    operands = reads(logits=logits, grad=grad) | writes(out=out) | backward_rounds(logits, tokens, streams, iters, eps)
    run(_sinkhorn_backward, tokens, Split(), **operands, streams=streams)
