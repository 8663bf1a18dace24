import torch
from hypothesis import strategies as st

from nnkit.functional.gate import gate_statistics
from tests.cases.case import STREAMS, WIDTHS, Case, Shape


def inputs(make, streams, width, masked=False, weight_dtype=None):
    arguments = {
        "x": make.activation(streams, width),
        "kv": make.activation((streams + 1) * width),
        "weight_hidden": make.normal(streams, width, dtype=weight_dtype or make.dtype),
        "weight_embed": make.normal(streams, width, dtype=weight_dtype or make.dtype),
    }
    return arguments | ({"mask": make.uniform(*make.lead) < 0.7} if masked else {})


def statistics(arguments, dtype):
    """The definition's dot, gate, rstd of x and rstd of the keys."""
    x, kv, hidden, embed = (arguments[name].detach().to(dtype) for name in ("x", "kv", "weight_hidden", "weight_embed"))
    keys = kv[..., : -x.shape[-1]].unflatten(-1, x.shape[-2:])
    return gate_statistics(x, keys, hidden * embed, 1e-6, 1e-20)


def away_from_the_cusp(arguments):
    # The gate's slope has a factor 1/√|z|, which magnifies summation noise near 0.
    dot, _, rstd_x, rstd_key = statistics(arguments, torch.float64)
    return ((dot * rstd_x * rstd_key).abs() * arguments["x"].shape[-1] ** -0.5 >= 1e-2).all(-1)


def masked_tokens_pass_through(arguments, outputs):
    if "mask" in arguments:
        assert torch.equal(outputs[0][~arguments["mask"]], arguments["x"][~arguments["mask"]])


def floor(tokens, itemsize, streams, width):
    row = tokens * width * itemsize
    return (3 * streams + 1) * row, (8 * streams + 3) * row


CASES = [
    Case(
        "engram_gate",
        inputs,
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
        differentiable=("x", "kv", "weight_hidden", "weight_embed"),
        invariants=masked_tokens_pass_through,
        refused=(("clamp_value", 0.0), ("eps", -1.0)),
        steady=away_from_the_cusp,
        shapes=[Shape(8192, {"streams": 4, "width": width}) for width in (4096, 7168)],
        floor=floor,
    )
]
