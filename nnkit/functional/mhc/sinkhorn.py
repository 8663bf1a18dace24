"""The projection of a token's mixing matrix onto the doubly stochastic ones."""

from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype, no_autocast


def check_mhc_sinkhorn(logits: Tensor, iters: int, eps: float) -> None:
    check.tensor("logits", logits, (..., "streams", "streams"))
    check.tensor("logits", logits, (..., logits.shape[-1], logits.shape[-1]))
    check.integer("iters", iters)
    check.number("eps", eps)


def mhc_sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Make logits [..., n, n] nearly doubly stochastic. The result has their dtype.

    A softmax over each row, plus eps, stands for the first of `iters` row normalisations. A column
    normalisation follows each, so the column sums are the tight ones.
    """
    check_mhc_sinkhorn(logits, iters, eps)
    with no_autocast(logits.device):
        comb = logits.to(compute_dtype(logits)).softmax(-1) + eps
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
        for _ in range(iters - 1):
            comb = comb / (comb.sum(-1, keepdim=True) + eps)
            comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb.to(logits.dtype)
