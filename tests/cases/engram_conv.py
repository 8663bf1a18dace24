import torch
from hypothesis import strategies as st

from nnkit.functional import conv as functional
from nnkit.ops import conv as ops
from tests.cases import engram_gate
from tests.cases.case import Case, Shape


def inputs(make, streams, width, dilation, masked=False, documents=False, cached=False, weight_dtype=None):
    """The last leading dimension is the sequence. A batch of one comes before them all, so that there is one."""
    arguments = engram_gate.inputs(make, streams, width, masked, weight_dtype)
    arguments |= {name: arguments[name].unsqueeze(0) for name in ("x", "kv", "mask") if name in arguments}
    tokens, dtype = (1, *make.lead), weight_dtype or make.dtype
    arguments |= {
        "norm_weight": make.normal(streams, width, dtype=dtype),
        "weight": make.normal(streams, width, 4, dtype=dtype, std=0.5),
        "dilation": dilation,
    }
    if documents:
        # Ids recur, and a document that comes back is a new one.
        arguments["document_ids"] = (make.uniform(*tokens) < 0.1).cumsum(-1) % 2
    if cached:
        arguments["history"] = make.normal(*tokens[:-1], 3 * dilation, streams * width)
        arguments["last_document"] = (make.uniform(*tokens[:-1]) < 0.2).long()
    return arguments


def away_from_the_cusp(arguments):
    # A token's gate also gets a gradient from the three tokens that see it.
    own = engram_gate.away_from_the_cusp(arguments)
    steady = own.clone()
    for back in (1, 2, 3):
        distance = back * arguments["dilation"]
        steady[..., distance:] &= own[..., :-distance]
    return steady


def floor(tokens, itemsize, streams, width, **_):
    # Per token, the convolution has the gate's inputs and outputs and no others.
    return engram_gate.floor(tokens, itemsize, streams, width)


CASES = [
    Case(
        "engram_conv",
        inputs,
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
        differentiable=("x", "kv", "weight_hidden", "weight_embed", "norm_weight", "weight"),
        invariants=engram_gate.masked_tokens_pass_through,
        refused=(("dilation", 0), ("clamp_value", 0.0), ("eps", -1.0), ("last_document", None)),
        steady=away_from_the_cusp,
        # The suites compile the first shape ahead of time, and only one with a history launches every kernel.
        shapes=[Shape(8192, {"streams": 4, "width": 4096, "dilation": 3} | more) for more in ({"cached": True}, {})],
        floor=floor,
        private=(ops.engram_conv, functional.engram_conv),
    )
]
