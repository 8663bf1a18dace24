"""TopKSampler beside FlashInfer and transformers. --tokens is the batch, and --width the vocabulary."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import nnkit
from benchmarks.workload import FORWARD, Build, Step, Workload
from tests.cases.case import Maker

BATCHES, VOCABULARY = (1, 64, 256), 128256
# Of the normal logits. Top-p at 0.9 keeps 4% of a row, and 61% of a flat one.
_SPREAD, _FLAT_SPREAD = 3.0, 1.0
_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    def sample(batch: int, dtype: torch.dtype, **settings: Any) -> Workload:
        rows, sizes = options.tokens or batch, {"vocabulary": options.width or VOCABULARY} | settings
        contenders: dict[str, Build] = {"nnkit": _sampler_step, "transformers": _warpers_step}
        if "top_logprobs" not in settings:
            contenders["flashinfer"] = _flashinfer_step
        floor = rows * sizes["vocabulary"] * dtype.itemsize
        # The kernels are the same for every batch.
        costs: dict[str, Any] = {"brief": True, "kernels": (dtype, str(settings)), "compile_tokens": 1}
        return Workload("sampling", "sampler", FORWARD, rows, sizes, contenders, dtype, floor, **costs)

    settings: Any
    for settings, dtype, batch in itertools.product(({}, {"top_p": 0.9}), (torch.float32, torch.bfloat16), BATCHES):
        yield sample(batch, dtype, **settings)
    for settings in ({"top_p": 0.9, "flat": True}, {"top_k": 50, "top_p": 0.9}, {"top_logprobs": 20}):
        for batch in (BATCHES[0], BATCHES[-1]):
            yield sample(batch, torch.float32, **settings)


def logits_of(workload: Workload, device: torch.device) -> Tensor:
    spread = _FLAT_SPREAD if workload.sizes.get("flat") else _SPREAD
    return Maker((workload.tokens,), workload.dtype, device).activation(workload.sizes["vocabulary"], std=spread)


def _sampler_step(workload: Workload, device: torch.device) -> Step:
    settings: Any = {"top_k": None} | {name: workload.sizes[name] for name in _SETTINGS if name in workload.sizes}
    logits, sampler = logits_of(workload, device), nnkit.TopKSampler(**settings)
    count = workload.sizes.get("top_logprobs")
    return Step(lambda: sampler(logits, top_logprobs=count))


def _flashinfer_step(workload: Workload, device: torch.device) -> Step:
    from flashinfer import sampling

    logits, top_k, top_p = logits_of(workload, device), workload.sizes.get("top_k"), workload.sizes.get("top_p")
    if top_k:
        return Step(lambda: sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, filter_apply_order="joint"))
    if top_p:
        return Step(lambda: sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p))
    return Step(lambda: sampling.sampling_from_logits(logits))


def _warpers_step(workload: Workload, device: torch.device) -> Step:
    """As `generate` does it: float32, transformers' warpers in its order, then softmax and multinomial."""
    from transformers import generation

    kinds = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper")
    given = zip(kinds, map(workload.sizes.get, _SETTINGS), strict=True)
    warpers = [getattr(generation, kind)(setting) for kind, setting in given if setting]
    logits, count = logits_of(workload, device), workload.sizes.get("top_logprobs")

    def sample() -> tuple[Tensor, ...]:
        scores = logits.float()
        # LogitsProcessorList would add the cost of inspecting each warper's signature. None of these reads the ids.
        for warper in warpers:
            scores = warper(None, scores)
        ids = torch.multinomial(scores.softmax(-1), 1)
        if count is None:
            return (ids.squeeze(1),)
        logprobs = logits.log_softmax(-1)
        return ids.squeeze(1), logprobs.gather(-1, ids), *logprobs.topk(count)

    return Step(sample)
