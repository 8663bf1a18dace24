import torch
from hypothesis import strategies as st

import nnkit
from nnkit.functional import hash as definition
from nnkit.ops import hash as op
from tests.cases.case import Case, Shape

VOCABULARY = 129280
V41 = {"layers": 2, "max_ngram": 4, "heads": 8}
SIZES = {"layers": st.integers(1, 3), "max_ngram": st.integers(2, 5), "heads": st.sampled_from([1, 3, 8, 33])}


def inputs(make, layers, max_ngram, heads):
    sizes = make.integers(layers, (max_ngram - 1) * heads, low=1, high=2**23)
    return {
        "ngram_token_ids": make.integers(*make.lead, max_ngram, high=VOCABULARY).int(),
        # Large enough for some products to wrap around.
        "multipliers": make.integers(layers, max_ngram, high=2**48),
        "vocab_sizes": sizes.view(layers, max_ngram - 1, heads).int(),
        "offsets": nnkit.engram_offsets(sizes.view(layers, max_ngram - 1, heads)),
    }


def sequence_inputs(make, length, mapped=False, masked=False, packed=False, cached=False, **sizes):
    arguments = inputs(make, **sizes)
    del arguments["ngram_token_ids"]
    tokens = (*make.lead, length)
    arguments = {"input_ids": make.integers(*tokens, high=50), **arguments, "vocab_size": 50, "pad_id": 2}
    if mapped:
        arguments["token_map"] = make.integers(50, high=VOCABULARY)
    if masked:
        arguments["mask"] = make.uniform(*tokens) < 0.8
    if packed:
        arguments["document_ids"] = (make.uniform(*tokens) < 0.3).cumsum(-1) % 2
    if cached:
        arguments["history"] = make.integers(*make.lead, sizes["max_ngram"] - 1, 1, low=-8, high=50).clamp_min(-1)
        arguments["last_document"] = make.integers(*make.lead, high=2)
    return arguments


def rows_stay_in_their_column(arguments, outputs):
    assert outputs[0].dtype == torch.int32
    within = outputs[0].movedim(0, -2) - arguments["offsets"]
    assert ((within >= 0) & (within < arguments["vocab_sizes"].flatten(1))).all()


CONTEXT = ("mapped", "masked", "packed", "cached")

# No `per_token`: the results start with the layers, not with the leading dimensions.
CASES = [
    Case(
        "engram_hash",
        inputs,
        st.fixed_dictionaries(SIZES),
        V41,
        invariants=rows_stay_in_their_column,
        shapes=[Shape(8192, V41)],
    ),
    Case(
        "engram_rows",
        sequence_inputs,
        st.fixed_dictionaries(
            SIZES
            | {"layers": st.just(1), "heads": st.just(2), "length": st.sampled_from([0, 1, 2, 70])}
            | dict.fromkeys(CONTEXT, st.booleans())
        ),
        {"layers": 1, "max_ngram": 3, "heads": 2, "length": 5} | dict.fromkeys(CONTEXT, True),
        invariants=rows_stay_in_their_column,
        refused=(("pad_id", 50), ("vocab_size", 0)),
        private=(op.engram_rows, definition.engram_rows),
    ),
]
