import torch
from hypothesis import strategies as st

from nnkit.functional import int4 as definition
from nnkit.ops import int4 as op
from tests.cases.case import Case, Shape

EVEN_WIDTHS = st.sampled_from([2, 40, 130, 320])
OUTPUTS = st.sampled_from([3, 72])
LLAMA_8B = {"outputs": 4096, "width": 4096}


def packed(make, *shape):
    return make.integers(*shape, high=256).to(torch.uint8)


def pack_inputs(make, width):
    return {"x": make.integers(*make.lead, width, low=-8, high=8).to(torch.int8)}


def unpack_inputs(make, width):
    return {"packed": packed(make, *make.lead, width // 2)}


def gemm_inputs(make, outputs, width):
    return {"a_packed": packed(make, *make.lead, width // 2), "b_packed": packed(make, outputs, width // 2)}


def linear_inputs(make, outputs, width, group_size=None, activation_bits=8, bias=True):
    return {
        "x": make.activation(width),
        "packed_weight": packed(make, outputs, (width + 1) // 2),
        "scales": make.uniform(width // (group_size or width), outputs, low=0.1, high=0.3) / width**0.5,
        "bias": make.normal(outputs, dtype=make.dtype) if bias else None,
        "group_size": group_size,
        "activation_bits": activation_bits,
    }


def unpacks_to_the_input(arguments, outputs):
    assert torch.equal(definition.unpack_int4(outputs[0]), arguments["x"])


def linear_floor(tokens, itemsize, outputs, width, group_size=None, **_):
    return outputs * (width // 2 + 4 * (width // (group_size or width))) + tokens * (width + outputs) * itemsize, None


CASES = [
    Case(
        "pack_int4",
        pack_inputs,
        st.fixed_dictionaries({"width": EVEN_WIDTHS}),
        {"width": 40},
        per_token=("x",),
        invariants=unpacks_to_the_input,
    ),
    Case(
        "unpack_int4",
        unpack_inputs,
        st.fixed_dictionaries({"width": EVEN_WIDTHS}),
        {"width": 40},
        per_token=("packed",),
    ),
    Case(
        "int4_gemm",
        gemm_inputs,
        st.fixed_dictionaries({"outputs": OUTPUTS, "width": EVEN_WIDTHS}),
        {"outputs": 24, "width": 96},
        per_token=("a_packed",),
        # With 2¹⁷ tokens, the result has more than 2³¹ elements.
        shapes=[Shape(2048, {"outputs": 28672, "width": 4096})],
        wide_sizes=LLAMA_8B,
        floor=lambda tokens, itemsize, outputs, width: ((tokens + outputs) * width // 2 + 4 * tokens * outputs, None),
    ),
    # With groups, a token's bits can depend on its batch. The example has none.
    Case(
        "int4_linear",
        linear_inputs,
        st.sampled_from(
            [
                {"outputs": 3, "width": 1},
                {"outputs": 72, "width": 129, "activation_bits": 4},
                {"outputs": 72, "width": 320, "bias": False},
                {"outputs": 3, "width": 96, "group_size": 32},
                {"outputs": 72, "width": 320, "group_size": 64, "activation_bits": 4},
                {"outputs": 8, "width": 768, "group_size": 384, "bias": False},
            ]
        ),
        {"outputs": 24, "width": 96},
        per_token=("x",),
        refused=(("group_size", 48), ("group_size", 64), ("group_size", 32.0), ("activation_bits", 6)),
        shapes=[Shape(32, {"outputs": 28672, "width": 4096})],
        wide_sizes=LLAMA_8B,
        floor=linear_floor,
        private=(op.int4_linear, definition.int4_linear),
    ),
]
