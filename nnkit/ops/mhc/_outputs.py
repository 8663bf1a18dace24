"""Uninitialised outputs for streams x [..., n, d]."""

from torch import Tensor

from nnkit.ops._kernel import floats


def one_stream(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1]))


def coefficients_and_stats(x: Tensor, fn: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """pre, post, comb, and the statistics that backward needs."""
    *tokens, streams, _ = x.shape
    pre, post, comb = floats(x, *tokens, streams), floats(x, *tokens, streams), floats(x, *tokens, streams, streams)
    return pre, post, comb, floats(x, *tokens, fn.shape[0] + 1)
