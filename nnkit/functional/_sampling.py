"""The distribution that TopKSampler draws from, and the draw.

Probabilities are held as integers, because their running sums are then exact, and the same on every run.
"""

import math

import torch
from torch import Tensor

from nnkit.functional._precision import compute_dtype, no_autocast
from nnkit.functional.routing import topk_gate

# Resolves probabilities of 1e-12, and leaves a 62-bit draw uniform to 2⁻²² after its reduction to this range.
_TOTAL_MASS = 2.0**40


def candidates(
    logits: Tensor, count: int, top_k: Tensor, temperature: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    """The ids [..., count] of the best logits, and int64 masses in proportion to their chances.

    Each setting broadcasts against [..., 1]. The first mass is always positive.
    """
    logits = logits.detach().to(compute_dtype(logits)).nan_to_num(-math.inf, math.inf, -math.inf)
    ids = topk_gate(logits, count)
    values = logits.gather(-1, ids)
    best, rank = values[..., :1], torch.arange(count, device=logits.device)

    greedy = (temperature == 0) | (best == -math.inf)
    # Selecting 0 for the best keeps inf - inf and 0/0 out.
    tempered = ((values - best) / temperature).where(values != best, 0.0)
    with no_autocast(logits.device):
        mass = (tempered.where(rank < top_k, -math.inf).softmax(-1) * _TOTAL_MASS).long()
    running = mass.cumsum(-1)
    in_nucleus = (running - mass < top_p * running[..., -1:]) | (top_p >= 1)
    kept = in_nucleus & (tempered >= min_p.log()) & ~greedy
    return ids, mass.where(kept, 0).maximum((rank == 0).long())


def draw(ids: Tensor, mass: Tensor, generator: torch.Generator | None) -> Tensor:
    """One of ids [..., count] per row, in proportion to `mass`. A mass of 0 is never drawn."""
    running = mass.cumsum(-1)
    total = running[..., -1:]
    # torch.compile cannot trace the `generator` overload with a symbolic shape, even if it is None.
    if generator is None:
        bits = torch.randint(2**62, total.shape, device=ids.device)
    else:
        bits = torch.randint(2**62, total.shape, device=ids.device, generator=generator)
    return ids.gather(-1, (running <= bits % total).sum(-1, keepdim=True)).squeeze(-1)
