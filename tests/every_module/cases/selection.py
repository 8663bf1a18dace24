import torch

import nnkit
from tests.cases import CASES as OPS
from tests.every_module.cases.case import ModuleCase, without_placement

VOCABULARY = 72
SHARES = ("temperature", "top_p", "min_p")


def inputs(make, settings):
    return {
        "logits": make.activation(VOCABULARY, std=2.0),
        # With a generator, each backend draws in its own way.
        "seeds": make.integers(*make.lead, high=2**62),
        "positions": make.integers(*make.lead, high=999),
        "return_logprobs": True,
        # Both forms of a setting that replaces the module's: one for each row, and one for all.
        "top_k": make.integers(*make.lead, low=-1, high=20),
        "temperature": make.uniform(*make.lead, low=-0.3, high=2.0).clamp_min(0),
        "top_p": 0.31,
        "min_p": 0.0,
    }


def reference(state, settings, logits, seeds, positions, return_logprobs=False, top_k=None, nudge=1.0, **given):
    most = settings.top_k if (settings.top_k or 0) > 0 else None
    temperature, top_p, min_p = (given.get(name, getattr(settings, name)) for name in SHARES)
    shares = (temperature * nudge, top_p if top_p == 1 else top_p * nudge, min_p)
    ids, logprobs = OPS["sample"].definition(logits, most, top_k, *shares, None, seeds, positions)
    return (ids, logprobs) if return_logprobs else ids


def is_steady(state, settings, return_logprobs=False, **inputs):
    """Which rows keep their token and their candidates when the chances move by far more than their rounding."""
    lower, upper = (reference(state, settings, **inputs, return_logprobs=True, nudge=each) for each in (0.9999, 1.0001))
    return (lower[0] == upper[0]) & torch.isclose(lower[1], upper[1], rtol=0, atol=2e-3)


MODULES = [
    ModuleCase(
        name="TopKSampler",
        constructor=without_placement(nnkit.TopKSampler),
        choices={
            "top_k": [9, None, 0, -1, 100],
            "temperature": [1.7, 0.8, 0.0],
            # Each of these two cuts off more than the other in some rows.
            "top_p": [0.73, 1.0],
            "min_p": [0.37, 0.0],
        },
        changeable=("top_k", *SHARES),
        inputs=inputs,
        options={"return_logprobs": True} | dict.fromkeys(("top_k", *SHARES), False),
        differentiable=(),
        reference=reference,
        steady=is_steady,
        positional={"top_k": 1},
        tilelang=True,
    )
]
