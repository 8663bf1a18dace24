import functools

from hypothesis import strategies as st

from tests.cases.activation import FP8, LIMITS, MANY_TOKENS, TOKENS
from tests.cases.case import Case, Shape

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

CASES = [
    case(
        "silu_and_mul_quant",
        st.fixed_dictionaries(SIZES | {"limit": LIMITS}),
        {"width": 192, "group_size": 64, "fmt": "fp8", "limit": 1.5, "scale_layout": "column"},
        per_token=("x",),
        refused=(*REFUSED, ("limit", -1.0)),
        shapes=[FP8_SHAPE, Shape(TOKENS, FP8_SHAPE.sizes | {"limit": 10.0}), MXFP4_SHAPE],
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
        floor=floor,
    ),
]
