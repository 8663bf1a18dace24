"""The sampler on logits [T, V]. A program takes a row, narrows it by top-k and then top-p, and draws."""

import torch
from torch import Tensor

import tilelang.language.common as T
from nnkit.kernels.tilelang.launch import run
from nnkit.kernels.tilelang.operands import reads, writes
from nnkit.kernels.tilelang.selection.logprobs import model_logprobs
from nnkit.kernels.tilelang.selection.tokens import WHOLE_PROGRAM, Tokens, flat_rows, one
from nnkit.kernels.tilelang.team import Expr, Row, Team, filled

# A temperature counts as at most this, whose reciprocal float32 still holds.
_HOTTEST = 2.0**126


@T.macro
def _split_mix(state: Expr) -> Expr:
    """One step of SplitMix64, on uint64. The constants are negated, because TileLang would write them as signed."""
    bits = filled(1, state - T.uint64(0x61C8864680B583EB), "uint64")
    bits[0] = T.uint64(0) - (bits[0] ^ (bits[0] >> 30)) * T.uint64(0x40A7B892E31B1A47)
    bits[0] = T.uint64(0) - (bits[0] ^ (bits[0] >> 27)) * T.uint64(0x6B2FB644ECCEEE15)
    bits[0] = bits[0] ^ (bits[0] >> 31)
    return bits[0]


@T.macro
def _share_of(total: Expr, bits: Expr) -> Expr:
    """⌊total · bits/2⁶³⌋ of the lowest 63 bits, one at a time so that no sum overflows."""
    share = filled(1, T.int64(0), "int64")
    for bit in T.serial(63):
        share[0] = (share[0] + T.cast((bits >> T.cast(bit, "uint64")) & 1, "int64") * total) >> 1
    return share[0]


@T.macro
def _sample(
    team: Team,
    logits: Row,
    vocabulary: Expr,
    top_k: Row,
    temperature: Row,
    top_p: Row,
    min_p: Row,
    seed: Row,
    position: Row,
    drawn: Row,
    logprob: Row,
) -> None:
    valid = top_k[0] >= -1 and temperature[0] >= 0.0 and top_p[0] >= 0.0 and min_p[0] >= 0.0
    is_random = valid and temperature[0] > 0.0
    coldness = filled(1, T.Select(is_random, 1.0 / temperature[0], 1.0))
    lowest = filled(1, T.Select(is_random, T.log(min_p[0]), 0.0))
    tokens = Tokens(team, logits, vocabulary, coldness[0])

    most = filled(1, T.int64(1), "int64")
    if is_random and tokens.best > -T.infinity("float32"):
        most[0] = T.Select(top_k[0] > 0, top_k[0], vocabulary)
    if most[0] < vocabulary:
        tokens.keep_best(one, most[0])
    if most[0] > 1 and top_p[0] < 1.0:
        mass = tokens.total(tokens.mass())
        wanted = filled(1, T.cast(top_p[0] * T.cast(mass, "float32"), "int64"), "int64")
        wanted[0] = T.min(T.max(wanted[0], 1), mass)
        tokens.keep_best(tokens.mass(), wanted[0])

    total = tokens.total(tokens.mass(lowest[0]))
    bits = _split_mix(_split_mix(T.cast(seed[0], "uint64")) ^ T.cast(position[0], "uint64"))
    token = tokens.token_past(tokens.mass(lowest[0]), _share_of(total, bits))
    if team.lane == 0:
        drawn[0] = token
        logprob[0] = T.Select(valid, tokens.logprob(tokens.logit(token), total), T.float32(torch.nan))


def _per_row(settings: Tensor | None, shared: float, like: Tensor, is_share: bool = True) -> Tensor:
    """A setting as float32, and -1 where it is out of range. So neither its form nor its dtype compiles a kernel."""
    if settings is None:
        return torch.full_like(like, shared)
    in_range = (settings >= 0) & (settings <= 1 if is_share else settings < torch.inf)
    return settings.detach().where(in_range, -1).float().clamp_max(_HOTTEST)


def sample_forward(
    logits: Tensor,
    most: int,
    top_ks: Tensor | None,
    temperatures: Tensor | None,
    top_ps: Tensor | None,
    min_ps: Tensor | None,
    temperature: float,
    top_p: float,
    min_p: float,
    seeds: Tensor,
    positions: Tensor | None,
    narrows: bool,
    own_logprobs: Tensor | None,
    top_ids: Tensor | None,
    top_logprobs: Tensor | None,
    ids: Tensor,
    logprobs: Tensor,
) -> None:
    request = reads(
        top_k=torch.full_like(ids, most) if top_ks is None else top_ks.long(),
        temperature=_per_row(temperatures, temperature, logprobs, is_share=False),
        top_p=_per_row(top_ps, top_p, logprobs),
        min_p=_per_row(min_ps, min_p, logprobs),
        seed=seeds.long(),
        position=torch.zeros_like(ids) if positions is None else positions.long(),
    )
    rows = flat_rows(logits)
    run(_sample, ids.numel(), WHOLE_PROGRAM, **rows, **request, **writes(drawn=ids, logprob=logprobs))
    if own_logprobs is not None and top_ids is not None and top_logprobs is not None:
        model_logprobs(rows, ids, own_logprobs, top_ids, top_logprobs)
