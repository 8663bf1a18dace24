import torch
from hypothesis import strategies as st

from tests.cases.case import Case, Shape, Variant

LENGTHS = st.sampled_from([1, 5, 72, 333, 1000])


def in_the_promised_order(arguments, outputs):
    values, indices = outputs
    assert indices.dtype == arguments["indices_type"]
    assert (values.diff() <= 0).all() if arguments.get("sorted") else (indices.long().diff() >= 0).all()


CASES = [
    Case.of(
        "topk",
        st.builds(
            dict.__or__,
            st.fixed_dictionaries({"length": LENGTHS, "topk": st.sampled_from([1, 7, 30]), "ranged": st.booleans()}),
            st.sampled_from(
                [{"sorted": True, "indices_type": torch.int64}, {"sorted_index": True, "indices_type": torch.int32}]
            ),
        ),
        {"length": 72, "topk": 20, "ranged": True, "sorted": True},
        per_token=("input", "begin", "end", "output_idx_offset"),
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
        own_suite=True,
    ),
    Case.of(
        "sample",
        st.fixed_dictionaries(
            {"vocabulary": st.sampled_from([1, 72, 333]), "most": st.sampled_from([None, 9]), "per_row": st.booleans()}
        ),
        {"vocabulary": 72, "most": 9, "per_row": True, "top_logprobs": 2},
        per_token=("logits", "seeds", "positions", "top_k", "temperature", "top_p", "min_p"),
        refused=(("temperature", -1.0), ("top_p", 1.5), ("min_p", -0.1), ("positions", None), ("generator", 0)),
        shapes=[Shape(256, {"vocabulary": 129280, "most": 512}, torch.float32)],
        # The selection's kernels are topk's, and long to compile.
        variants=[Variant(sizes={"vocabulary": 8192, "most": None, "per_row": True, "top_logprobs": 0})],
        own_suite=True,
    ),
]
