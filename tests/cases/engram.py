import torch
from hypothesis import strategies as st

from nnkit._diagnose.cases.engram import V41
from tests.cases.case import STREAMS, WIDTHS, Case, Shape, Variant

HASH_SIZES = {"layers": st.integers(1, 3), "max_ngram": st.integers(2, 5), "heads": st.sampled_from([1, 3, 8, 33])}


def rows_stay_in_their_column(arguments, outputs):
    assert outputs[0].dtype == torch.int32
    within = outputs[0].movedim(0, -2) - arguments["offsets"]
    assert ((within >= 0) & (within < arguments["vocab_sizes"].flatten(1))).all()


CONTEXT = ("mapped", "masked", "packed", "cached")


def masked_tokens_pass_through(arguments, outputs):
    if "mask" in arguments:
        assert torch.equal(outputs[0][~arguments["mask"]], arguments["x"][~arguments["mask"]])


def gate_floor(tokens, itemsize, streams, width, **_):
    row = tokens * width * itemsize
    return (3 * streams + 1) * row, (8 * streams + 3) * row


CASES = [
    # The hashes have no `per_token`: their results start with the layers, not with the leading dimensions.
    Case.of(
        "engram_hash",
        st.fixed_dictionaries(HASH_SIZES),
        V41,
        invariants=rows_stay_in_their_column,
        shapes=[Shape(8192, V41)],
    ),
    Case.of(
        "engram_rows",
        st.fixed_dictionaries(
            HASH_SIZES
            | {"layers": st.just(1), "heads": st.just(2), "length": st.sampled_from([0, 1, 2, 70])}
            | dict.fromkeys(CONTEXT, st.booleans())
        ),
        {"layers": 1, "max_ngram": 3, "heads": 2, "length": 5} | dict.fromkeys(CONTEXT, True),
        invariants=rows_stay_in_their_column,
        refused=(("pad_id", 50), ("vocab_size", 0)),
    ),
    Case.of(
        "engram_gate",
        st.fixed_dictionaries(
            {
                "streams": STREAMS,
                "width": WIDTHS,
                "masked": st.booleans(),
                "weight_dtype": st.sampled_from([None, torch.float32]),
            }
        ),
        {"streams": 4, "width": 72, "masked": True},
        per_token=("x", "kv", "mask"),
        invariants=masked_tokens_pass_through,
        refused=(("clamp_value", 0.0), ("eps", -1.0)),
        shapes=[Shape(8192, {"streams": 4, "width": width}) for width in (4096, 7168)],
        floor=gate_floor,
        headline=True,
    ),
    Case.of(
        "engram_conv",
        st.fixed_dictionaries(
            {
                # Summing many channels' gradients is slow in the interpreter. Other tests have the larger sizes.
                "streams": st.integers(1, 3),
                "width": st.sampled_from([1, 3, 16, 72]),
                "dilation": st.sampled_from([3, 1, 4]),
                "masked": st.booleans(),
                "documents": st.booleans(),
                "cached": st.booleans(),
                "weight_dtype": st.sampled_from([None, torch.float32]),
            }
        ),
        {"streams": 2, "width": 12, "dilation": 2, "masked": True, "documents": True, "cached": True},
        # No `per_token`, because a token depends on those before it. engram/test_conv.py has those checks.
        invariants=masked_tokens_pass_through,
        refused=(("dilation", 0), ("clamp_value", 0.0), ("eps", -1.0), ("last_document", None)),
        # The suites compile the first shape ahead of time, and only one with a history launches every kernel.
        shapes=[Shape(8192, {"streams": 4, "width": 4096, "dilation": 3} | more) for more in ({"cached": True}, {})],
        variants=[Variant(), Variant("wide", {"streams": 2, "width": 7168, "cached": False})],
        # Per token, the convolution has the gate's inputs and outputs and no others.
        floor=gate_floor,
    ),
    Case.of(
        "engram_lookup",
        # Few rows make runs of equal ids that span the backward's chunks.
        st.fixed_dictionaries(
            {"columns": st.sampled_from([1, 2]), "num_rows": st.sampled_from([1, 7, 500]), "row_width": WIDTHS}
        ),
        {"columns": 2, "num_rows": 11, "row_width": 72},
        per_token=("rows",),
        refused=(("sparse", 1), ("table", torch.empty(2**31 + 1, 1, device="meta"))),
        shapes=[Shape(8192, {"columns": 24, "num_rows": 2**20, "row_width": 256})],
        variants=[Variant(sizes={"num_rows": 9})],
        floor=lambda tokens, itemsize, columns, num_rows, row_width: (
            2 * tokens * columns * row_width * itemsize,
            (3 * tokens * columns + num_rows) * row_width * itemsize,
        ),
    ),
]
