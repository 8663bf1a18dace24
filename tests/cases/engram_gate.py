import torch
from hypothesis import strategies as st

from tests.cases.case import STREAMS, WIDTHS, Case, Shape


def masked_tokens_pass_through(arguments, outputs):
    if "mask" in arguments:
        assert torch.equal(outputs[0][~arguments["mask"]], arguments["x"][~arguments["mask"]])


def floor(tokens, itemsize, streams, width):
    row = tokens * width * itemsize
    return (3 * streams + 1) * row, (8 * streams + 3) * row


CASES = [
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
        floor=floor,
    )
]
