"""The distribution that TopKSampler draws from, and the draw.

Probabilities are held as integers, because their running sums are then exact, and the same on every run.
"""

import math

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype, no_autocast
from nnkit.functional.moe.topk_gate import topk_gate

# Resolves probabilities of 1e-12, and leaves a 62-bit draw uniform to 2⁻²² after its reduction to this range.
_TOTAL_MASS = 2.0**40
# A temperature counts as at most this, whose reciprocal float32 still holds.
HOTTEST = 2.0**126


def check_sample(
    logits: Tensor,
    most: int | None,
    top_k: Tensor | None,
    temperature: float | Tensor,
    top_p: float | Tensor,
    min_p: float | Tensor,
    generator: torch.Generator | None,
    seeds: Tensor | None,
    positions: Tensor | None,
    top_logprobs: int | None,
) -> None:
    check.tensor("logits", logits, (..., "vocabulary"))
    rows, device = logits.shape[:-1], logits.device
    for name, integers in (("top_k", top_k), ("seeds", seeds), ("positions", positions)):
        if integers is not None:
            check.tensor(name, integers, rows, dtypes=check.INDICES, device=device)
    if most is not None:
        check.integer("top_k", most)
    if top_logprobs is not None:
        check.integer("top_logprobs", top_logprobs, low=0, high=logits.shape[-1])
    for name, setting, high in (("temperature", temperature, math.inf), ("top_p", top_p, 1.0), ("min_p", min_p, 1.0)):
        if isinstance(setting, Tensor):
            check.tensor(name, setting, rows, device=device)
        else:
            check.number(name, setting, high=high)
    if seeds is not None and positions is None:
        raise ValueError("positions: expected a tensor beside seeds, got None")
    if seeds is None and positions is not None:
        raise ValueError("seeds: expected a tensor beside positions, got None")
    if generator is None:
        return
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator: expected a torch.Generator, got {type(generator).__name__}")
    if seeds is not None:
        raise ValueError("generator: expected None beside seeds, got a generator")
    if generator.device.type != device.type:
        raise ValueError(f"generator: expected one on {device}, got one on {generator.device}")


def _valid_rows(
    logits: Tensor, top_k: Tensor | None, temperature: float | Tensor, top_p: float | Tensor, min_p: float | Tensor
) -> Tensor:
    """Which rows [..., 1] have only settings that `check_sample` would take as numbers."""
    valid = logits.new_ones(logits.shape[:-1], dtype=torch.bool) if top_k is None else top_k >= -1
    if isinstance(temperature, Tensor):
        valid = valid & temperature.isfinite() & (temperature >= 0)
    for share in (top_p, min_p):
        if isinstance(share, Tensor):
            valid = valid & (share >= 0) & (share <= 1)
    return valid.unsqueeze(-1)


def _per_row(setting: float | Tensor, logits: Tensor) -> Tensor:
    dtype = compute_dtype(logits)
    if isinstance(setting, Tensor):
        return setting.detach().to(dtype).clamp_max(HOTTEST).unsqueeze(-1)
    return logits.new_full((1,), min(float(setting), HOTTEST), dtype=dtype)


def _without_nan(logits: Tensor) -> Tensor:
    return logits.detach().to(compute_dtype(logits)).nan_to_num(-math.inf, math.inf, -math.inf)


def _candidates(
    logits: Tensor, count: int, top_k: int | Tensor, temperature: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    """The ids [..., count] of the best logits, and int64 masses in proportion to their chances.

    Each setting broadcasts against [..., 1]. The first mass is always positive.
    """
    logits = _without_nan(logits)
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


def random_bits(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    """62 bits for each row."""
    # torch.compile cannot trace the `generator` overload with a symbolic shape, even if it is None.
    if generator is None:
        return torch.randint(2**62, logits.shape[:-1], device=logits.device)
    return torch.randint(2**62, logits.shape[:-1], device=logits.device, generator=generator)


def _split_mix(state: Tensor) -> Tensor:
    """One step of SplitMix64. The constants are signed, and the masks make the shifts logical."""
    bits = state - 0x61C8864680B583EB
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * -0x40A7B892E31B1A47
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * -0x6B2FB644ECCEEE15
    return bits ^ ((bits >> 31) & (2**33 - 1))


def _share_of(total: Tensor, bits: Tensor) -> Tensor:
    """⌊total · bits/2⁶³⌋ of the lowest 63 bits, 21 at a time so that no product overflows."""
    share = torch.zeros_like(total)
    for shift in (0, 21, 42):
        share = (share + ((bits >> shift) & (2**21 - 1)) * total) >> 21
    return share


def _model_logprobs(logits: Tensor, drawn: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probability of the drawn token before any setting, and the ids and those of the `count` best."""
    logits = _without_nan(logits)
    best, possible = logits.amax(-1, keepdim=True), logits > -math.inf
    with no_autocast(logits.device):
        logprobs = (logits - best).where(logits != best, 0.0).log_softmax(-1).where(possible, -math.inf)
    ids = topk_gate(logits, count) if count else drawn[..., :0].clone()
    return logprobs.gather(-1, drawn).squeeze(-1), ids.where(possible.gather(-1, ids), 0), logprobs.gather(-1, ids)


def sample(
    logits: Tensor,
    most: int | None,
    top_k: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    top_logprobs: int | None = None,
) -> tuple[Tensor, ...]:
    """An id [...] for each row of logits [..., V], and the logarithm of the chance that it had.

    A row keeps its `top_k` best, or without that `most`, or without that all. A `top_k` of 0 or -1 keeps all too.
    A row with a setting out of range is greedy, and its logarithm is NaN.
    With `top_logprobs`, the model's own log-probability [...] of that id follows, and then the ids [..., top_logprobs]
    and log-probabilities of its best tokens. A place that no possible token fills has id 0 and -inf.
    """
    check_sample(logits, most, top_k, temperature, top_p, min_p, generator, seeds, positions, top_logprobs)
    vocabulary, valid = logits.shape[-1], _valid_rows(logits, top_k, temperature, top_p, min_p)
    count = min(most or vocabulary, vocabulary) if top_k is None else vocabulary
    kept = count if top_k is None else top_k.where(top_k > 0, vocabulary).unsqueeze(-1)
    heat, *shares = (_per_row(setting, logits) for setting in (temperature, top_p, min_p))
    ids, mass = _candidates(logits, count, kept, heat.where(valid, 0), *shares)
    total = mass.sum(-1, keepdim=True)
    if seeds is None or positions is None:
        point = random_bits(logits, generator).unsqueeze(-1) % total
    else:
        # As the kernels draw: in the order of the ids, and at a point that rounding of the total hardly moves.
        ids, order = ids.sort(-1)
        mass = mass.gather(-1, order)
        point = _share_of(total, _split_mix(_split_mix(seeds.long()) ^ positions.long()).unsqueeze(-1))
    slot = (mass.cumsum(-1) <= point).sum(-1, keepdim=True)
    drawn, dtype = ids.gather(-1, slot), compute_dtype(logits)
    logprob = (mass.gather(-1, slot).to(dtype) / total.to(dtype)).log()
    logprob = logprob.where(logits.gather(-1, drawn) > -math.inf, -math.inf).where(valid, math.nan)
    own = () if top_logprobs is None else _model_logprobs(logits, drawn, top_logprobs)
    return drawn.squeeze(-1), logprob.squeeze(-1), *own
