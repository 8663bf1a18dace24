import torch
from hypothesis import strategies as st

from nnkit._diagnose.cases.engram import V41
from tests.cases.case import Case, Shape

SIZES = {"layers": st.integers(1, 3), "max_ngram": st.integers(2, 5), "heads": st.sampled_from([1, 3, 8, 33])}


def rows_stay_in_their_column(arguments, outputs):
    assert outputs[0].dtype == torch.int32
    within = outputs[0].movedim(0, -2) - arguments["offsets"]
    assert ((within >= 0) & (within < arguments["vocab_sizes"].flatten(1))).all()


CONTEXT = ("mapped", "masked", "packed", "cached")

# No `per_token`: the results start with the layers, not with the leading dimensions.
CASES = [
    Case.of(
        "engram_hash",
        st.fixed_dictionaries(SIZES),
        V41,
        invariants=rows_stay_in_their_column,
        shapes=[Shape(8192, V41)],
    ),
    Case.of(
        "engram_rows",
        st.fixed_dictionaries(
            SIZES
            | {"layers": st.just(1), "heads": st.just(2), "length": st.sampled_from([0, 1, 2, 70])}
            | dict.fromkeys(CONTEXT, st.booleans())
        ),
        {"layers": 1, "max_ngram": 3, "heads": 2, "length": 5} | dict.fromkeys(CONTEXT, True),
        invariants=rows_stay_in_their_column,
        refused=(("pad_id", 50), ("vocab_size", 0)),
    ),
]
