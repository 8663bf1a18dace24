import functools

import torch
from hypothesis import strategies as st

from nnkit.functional.quant import int4_gemm as definition
from tests.cases.activation import FP8, LIMITS, MANY_TOKENS, TOKENS
from tests.cases.case import Case, Shape, Variant

SIZES = {
    "width": st.sampled_from([32, 96, 320, 1152]),
    "group_size": st.sampled_from([32, 64, 128]),
    "fmt": st.sampled_from(["fp8", "mxfp8", "mxfp4"]),
    "scale_layout": st.sampled_from(["row", "column"]),
}
REFUSED = (
    *(("group_size", size) for size in (0, 16, 96, 256, 64.0)),
    # One of the sizes on offer, but not a divisor of the examples' width.
    ("group_size", 128),
    ("fmt", "int4"),
    ("scale_layout", "swizzled"),
)


def floor(tokens, itemsize, width, group_size, fmt, halves=1, **_):
    quantized = width // (2 if fmt == "mxfp4" else 1) + (4 if fmt == "fp8" else 1) * width // group_size
    return tokens * (halves * width * itemsize + quantized), None


def shapes(width):
    formats = ((128, "fp8"), (32, "mxfp4"))
    return [Shape(TOKENS, {"width": width, "group_size": size, "fmt": fmt}) for size, fmt in formats]


case = functools.partial(Case.of, many_tokens=MANY_TOKENS)
FP8_SHAPE, MXFP4_SHAPE = shapes(4096)
FORMAT_VARIANTS = [
    Variant(),
    Variant("mxfp4", {"fmt": "mxfp4", "group_size": 32, "scale_layout": "column"}),
    Variant("mxfp8", {"fmt": "mxfp8", "group_size": 32}),
]


EVEN_WIDTHS = st.sampled_from([2, 40, 130, 320])
OUTPUTS = st.sampled_from([3, 72])
LLAMA_8B = {"outputs": 4096, "width": 4096}
# The INT4 tiles follow these. Inputs to compile with are drawn on the CPU, so they take the smaller LLAMA_8B.
TOKEN_CLASSES = (16, 32, 64, 256, 1024)


def unpacks_to_the_input(arguments, outputs):
    assert torch.equal(definition.unpack_int4(outputs[0]), arguments["x"])


def linear_floor(tokens, itemsize, outputs, width, group_size=None, **_):
    return outputs * (width // 2 + 4 * (width // (group_size or width))) + tokens * (width + outputs) * itemsize, None


CASES = [
    case(
        "silu_and_mul_quant",
        st.fixed_dictionaries(SIZES | {"limit": LIMITS}),
        {"width": 192, "group_size": 64, "fmt": "fp8", "limit": 1.5, "scale_layout": "column"},
        per_token=("x",),
        refused=(*REFUSED, ("limit", -1.0)),
        shapes=[FP8_SHAPE, Shape(TOKENS, FP8_SHAPE.sizes | {"limit": 10.0}), MXFP4_SHAPE],
        variants=FORMAT_VARIANTS,
        floor=functools.partial(floor, halves=2),
    ),
    case(
        "quantize",
        st.fixed_dictionaries(SIZES),
        {"width": 96, "group_size": 32, "fmt": "mxfp4"},
        per_token=("x",),
        refused=REFUSED,
        shapes=shapes(8192),
        floor=floor,
    ),
    case(
        "dequantize",
        st.fixed_dictionaries(SIZES),
        {"width": 96, "group_size": 32, "fmt": "mxfp4"},
        per_token=("data", "scales"),
        refused=(("out_dtype", None), ("out_dtype", FP8)),
        shapes=shapes(8192),
        variants=FORMAT_VARIANTS,
        floor=floor,
    ),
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
        variants=[Variant(sizes=LLAMA_8B)],
        token_classes=TOKEN_CLASSES,
        own_suite=True,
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
        variants=[
            Variant(sizes=LLAMA_8B),
            Variant("groups", LLAMA_8B | {"group_size": 128}),
            Variant("default groups", LLAMA_8B | {"group_size": 32}),
        ],
        token_classes=TOKEN_CLASSES,
        own_suite=True,
        floor=linear_floor,
    ),
]
