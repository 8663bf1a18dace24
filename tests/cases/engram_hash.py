import torch
from hypothesis import strategies as st

from tests.cases.case import Case


def inputs(make, layers, max_ngram, heads):
    sizes = make.integers(layers, (max_ngram - 1) * heads, low=1, high=2**24)
    return {
        "ngram_token_ids": make.integers(*make.lead, max_ngram, high=129280).int(),
        # Large enough for some products to wrap around.
        "multipliers": make.integers(layers, max_ngram, high=2**48),
        "vocab_sizes": sizes.view(layers, max_ngram - 1, heads).int(),
        "offsets": (sizes.cumsum(1) - sizes).int(),
    }


def rows_stay_in_their_column(arguments, outputs):
    assert outputs[0].dtype == torch.int32
    within = outputs[0].movedim(0, -2) - arguments["offsets"]
    assert ((within >= 0) & (within < arguments["vocab_sizes"].flatten(1))).all()


CASES = [
    Case(
        "engram_hash",
        inputs,
        st.fixed_dictionaries(
            {"layers": st.integers(1, 3), "max_ngram": st.integers(2, 5), "heads": st.sampled_from([1, 3, 8])}
        ),
        {"layers": 2, "max_ngram": 4, "heads": 8},
        # No `per_token`: the result starts with the layers, not with the leading dimensions.
        invariants=rows_stay_in_their_column,
    )
]
