"""From the projection to pre, post and comb, a thread for each token. A head has only pre.

`stats` [T, mixes + 1] keeps what backward needs: the normalised projection, then rstd.
"""

from typing import Any

from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.mhc.project import project
from nnkit.kernels.tilelang.mhc.sinkhorn import balance
from nnkit.kernels.tilelang.operands import Number, reads, whole, writes
from nnkit.kernels.tilelang.plan import Split
from nnkit.kernels.tilelang.team import Expr, Local, Row, Team, filled, sigmoid


@T.macro
def logits_of(part: int, stats: Row | Local, scale: Row, base: Row, streams: int) -> Local:
    """Those of pre, post or comb, for `part` 0, 1 or 2."""
    logits = filled(streams * streams if part == 2 else streams)
    for at in T.unroll(int(logits.shape[0])):
        logits[at] = scale[part] * stats[part * streams + at] + base[part * streams + at]
    return logits


@T.macro
def _coefficients(
    team: Team,
    partials: Row,
    scale: Row,
    base: Row,
    stats: Row,
    pre: Row,
    post: Row | None,
    comb: Row | None,
    iters: Expr,
    eps: Expr,
    norm_eps: Expr,
    length: Expr,
    mixes: int,
    streams: int,
) -> None:
    totals = filled(mixes + 1)
    for stream in T.serial(streams):
        for at in T.unroll(mixes + 1):
            totals[at] += partials[stream * (mixes + 1) + at]
    totals[mixes] = 1.0 / T.sqrt(totals[mixes] / length + norm_eps)
    stats[mixes] = totals[mixes]
    for at in T.unroll(mixes):
        totals[at] *= totals[mixes]
        stats[at] = totals[at]
    for_pre = logits_of(0, totals, scale, base, streams)
    for at in T.unroll(streams):
        pre[at] = sigmoid(for_pre[at]) + eps
    if post is not None and comb is not None:
        for_post = logits_of(1, totals, scale, base, streams)
        for at in T.unroll(streams):
            post[at] = 2.0 * sigmoid(for_post[at])
        balanced = balance(logits_of(2, totals, scale, base, streams), None, iters, eps, streams)
        for at in T.unroll(streams * streams):
            comb[at] = balanced[at]


def coefficients_forward(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *rest: Any) -> None:
    iters, eps, norm_eps, pre, post, comb, stats = rest
    operands = reads(partials=project(x, fn)) | whole(scale=scale, base=base)
    operands |= writes(stats=stats, pre=pre, post=post, comb=comb)
    numbers = {"iters": Number(iters), "eps": eps, "norm_eps": norm_eps, "length": float(fn.shape[1])}
    run(_coefficients, x.shape[:-2].numel(), Split(), **operands, **numbers, mixes=len(fn), streams=x.shape[-2])
