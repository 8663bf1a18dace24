import torch
from hypothesis import strategies as st

from nnkit.functional import _sampling
from nnkit.ops import sampling
from tests.cases.case import Case, Shape

LENGTHS = st.sampled_from([1, 5, 72, 333, 1000])


def topk_inputs(make, length, topk, ranged=False, **settings):
    # Rounding makes ties common. A finite fill lets the suites subtract results.
    arguments = {"input": make.activation(length, std=4.0).round(), "topk": topk, "value_oob_fill_value": -99.0}
    if ranged:
        end = make.integers(*make.lead, high=length + 1)
        arguments |= {"begin": (end * make.uniform(*make.lead) / 2).int(), "end": end.int()}
        arguments["output_idx_offset"] = make.integers(*make.lead, low=-50, high=50).int()
    return arguments | settings


def in_the_promised_order(arguments, outputs):
    values, indices = outputs
    assert indices.dtype == arguments["indices_type"]
    assert (values.diff() <= 0).all() if arguments.get("sorted") else (indices.long().diff() >= 0).all()


def sample_inputs(make, vocabulary, most, per_row=False):
    arguments = {"logits": make.activation(vocabulary, std=2.0), "most": most}
    arguments |= {"seeds": make.integers(*make.lead, high=2**62), "positions": make.integers(*make.lead, high=999)}
    if not per_row:
        return arguments | {"temperature": 0.8, "top_p": 0.93, "min_p": 0.01}
    return arguments | {
        "top_k": make.integers(*make.lead, low=1, high=(most or vocabulary) + 1),
        "temperature": make.uniform(*make.lead, low=-0.3, high=2.0).clamp_min(0),
        "top_p": make.uniform(*make.lead, high=1.3).clamp_max(1),
        "min_p": make.uniform(*make.lead, low=-0.2, high=0.2).clamp_min(0),
    }


CASES = [
    Case(
        "topk",
        topk_inputs,
        st.builds(
            dict.__or__,
            st.fixed_dictionaries({"length": LENGTHS, "topk": st.sampled_from([1, 7, 30]), "ranged": st.booleans()}),
            st.sampled_from(
                [{"sorted": True, "indices_type": torch.int64}, {"sorted_index": True, "indices_type": torch.int32}]
            ),
        ),
        {"length": 72, "topk": 20, "ranged": True, "sorted": True},
        per_token=("input", "begin", "end", "output_idx_offset"),
        differentiable=("input",),
        invariants=in_the_promised_order,
        refused=(
            ("topk", 0),
            ("topk", 2.0),
            ("sorted", 1),
            ("sorted_index", True),
            ("indices_type", torch.int16),
            ("hint", 0),
            ("output_idx", torch.zeros(7, 20)),
            ("idx_oob_fill_value", 2**63),
            ("value_oob_fill_value", 1e39),
            ("value_oob_fill_value", None),
            ("return_value", None),
            ("abort_when_nan_found", None),
        ),
        shapes=[Shape(256, {"length": 131072, "topk": 512, "sorted": True})],
    ),
    Case(
        "sample",
        sample_inputs,
        st.fixed_dictionaries(
            {"vocabulary": st.sampled_from([1, 72, 333]), "most": st.sampled_from([None, 9]), "per_row": st.booleans()}
        ),
        {"vocabulary": 72, "most": 9, "per_row": True},
        per_token=("logits", "seeds", "positions", "top_k", "temperature", "top_p", "min_p"),
        refused=(("temperature", -1.0), ("top_p", 1.5), ("min_p", -0.1), ("positions", None), ("generator", 0)),
        shapes=[Shape(256, {"vocabulary": 129280, "most": 512}, torch.float32)],
        private=(sampling.sample, _sampling.sample),
    ),
]
