"""transformers' sampling as `generate` does it: its own warpers in its order, then softmax and multinomial."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import Step, Workload


def runs(workload: Workload) -> bool:
    return workload.name in ("sampler", "sampler_top_p")


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    from transformers.generation import logits_process

    kinds = {
        "temperature": logits_process.TemperatureLogitsWarper,
        "top_k": logits_process.TopKLogitsWarper,
        "top_p": logits_process.TopPLogitsWarper,
        "min_p": logits_process.MinPLogitsWarper,
    }
    warpers = [kind(setting) for name, kind in kinds.items() if (setting := workload.details.get(name))]

    def sample() -> Tensor:
        scores = arguments["scores"]
        # LogitsProcessorList would add the cost of inspecting each warper's signature. None of these reads the ids.
        for warper in warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    return Step(sample)
