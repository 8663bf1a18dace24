"""Cases of top-k and the sampler."""

from typing import Any

from nnkit._diagnose.case import ODD_WIDTH, Arguments, Case, Maker
from nnkit.functional.selection import sample as eager
from nnkit.ops.selection.sample import sample


def topk_inputs(make: Maker, length: int, topk: int, ranged: bool = False, **settings: Any) -> Arguments:
    # Rounding makes ties common. A finite fill lets results be subtracted.
    arguments = {"input": make.activation(length, std=4.0).round(), "topk": topk, "value_oob_fill_value": -99.0}
    if ranged:
        end = make.integers(*make.lead, high=length + 1)
        arguments |= {"begin": (end * make.uniform(*make.lead) / 2).int(), "end": end.int()}
        arguments["output_idx_offset"] = make.integers(*make.lead, low=-50, high=50).int()
    return arguments | settings


def sample_inputs(
    make: Maker, vocabulary: int, most: int | None, per_row: bool = False, top_logprobs: int | None = None
) -> Arguments:
    arguments: Arguments = {"logits": make.activation(vocabulary, std=2.0), "most": most, "top_logprobs": top_logprobs}
    arguments |= {"seeds": make.integers(*make.lead, high=2**62), "positions": make.integers(*make.lead, high=999)}
    if not per_row:
        return arguments | {"temperature": 0.8, "top_p": 0.93, "min_p": 0.01}
    return arguments | {
        "top_k": make.integers(*make.lead, low=1, high=(most or vocabulary) + 1) * make.integers(*make.lead, high=2),
        "temperature": make.uniform(*make.lead, low=-0.3, high=2.0).clamp_min(0),
        "top_p": make.uniform(*make.lead, high=1.3).clamp_max(1),
        "min_p": make.uniform(*make.lead, low=-0.2, high=0.2).clamp_min(0),
    }


CASES = [
    Case(
        "topk",
        topk_inputs,
        {"length": ODD_WIDTH, "topk": 21, "ranged": True, "sorted": True},
        {"length": 16384, "topk": 512, "sorted_index": True},
        differentiable=("input",),
    ),
    Case(
        "sample",
        sample_inputs,
        {"vocabulary": ODD_WIDTH, "most": None, "per_row": True},
        {"vocabulary": 16384, "most": 50, "per_row": True, "top_logprobs": 3},
        private=(sample, eager.sample),
        known_as="TopKSampler",
    ),
]
