import torch
from hypothesis import strategies as st

from tests.cases import engram_gate
from tests.cases.case import Case, Shape


def floor(tokens, itemsize, streams, width, **_):
    # Per token, the convolution has the gate's inputs and outputs and no others.
    return engram_gate.floor(tokens, itemsize, streams, width)


CASES = [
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
        # No `per_token`, because a token depends on those before it. test_engram_conv.py has those checks.
        invariants=engram_gate.masked_tokens_pass_through,
        refused=(("dilation", 0), ("clamp_value", 0.0), ("eps", -1.0), ("last_document", None)),
        # The suites compile the first shape ahead of time, and only one with a history launches every kernel.
        shapes=[Shape(8192, {"streams": 4, "width": 4096, "dilation": 3} | more) for more in ({"cached": True}, {})],
        floor=floor,
    )
]
