import torch
from hypothesis import strategies as st

from nnkit.functional.quant import int4_gemm as definition
from tests.cases.case import Case, Shape

EVEN_WIDTHS = st.sampled_from([2, 40, 130, 320])
OUTPUTS = st.sampled_from([3, 72])
LLAMA_8B = {"outputs": 4096, "width": 4096}


def unpacks_to_the_input(arguments, outputs):
    assert torch.equal(definition.unpack_int4(outputs[0]), arguments["x"])


def linear_floor(tokens, itemsize, outputs, width, group_size=None, **_):
    return outputs * (width // 2 + 4 * (width // (group_size or width))) + tokens * (width + outputs) * itemsize, None


CASES = [
    Case.of(
        "pack_int4",
        st.fixed_dictionaries({"width": EVEN_WIDTHS}),
        {"width": 40},
        per_token=("x",),
        invariants=unpacks_to_the_input,
    ),
    Case.of(
        "unpack_int4",
        st.fixed_dictionaries({"width": EVEN_WIDTHS}),
        {"width": 40},
        per_token=("packed",),
    ),
    Case.of(
        "int4_gemm",
        st.fixed_dictionaries({"outputs": OUTPUTS, "width": EVEN_WIDTHS}),
        {"outputs": 24, "width": 96},
        per_token=("a_packed",),
        # With 2¹⁷ tokens, the result has more than 2³¹ elements.
        shapes=[Shape(2048, {"outputs": 28672, "width": 4096})],
        wide_sizes=LLAMA_8B,
        floor=lambda tokens, itemsize, outputs, width: ((tokens + outputs) * width // 2 + 4 * tokens * outputs, None),
    ),
    # With groups, a token's bits can depend on its batch. The example has none.
    Case.of(
        "int4_linear",
        st.sampled_from(
            [
                {"outputs": 3, "width": 1},
                {"outputs": 72, "width": 129, "activation_bits": 4},
                {"outputs": 72, "width": 320, "bias": False},
                {"outputs": 3, "width": 96, "group_size": 32},
                {"outputs": 72, "width": 129, "group_size": 32},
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
    ),
]
