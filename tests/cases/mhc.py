import torch
from hypothesis import strategies as st

from nnkit._diagnose.cases.mhc import RECOMPUTE_ARGUMENTS
from tests.cases.case import STREAMS, WIDTHS, Case, Shape, Variant

SIZES = st.fixed_dictionaries({"streams": STREAMS, "width": WIDTHS})
ITERS = st.sampled_from([1, 3, 20])
SIZES_AND_ITERS = st.fixed_dictionaries({"streams": STREAMS, "width": WIDTHS, "iters": ITERS})
EXAMPLE = {"streams": 4, "width": 72}
SHAPES = [Shape(8192, {"streams": 4, "width": 4096})]
BAD_SETTINGS = (("eps", -1.0), ("eps", float("nan")), ("norm_eps", "small"))


def columns_sum_to_one(comb):
    assert (comb >= 0).all()
    # eps in the divisor costs most when a column's sum was small, as after a single round.
    torch.testing.assert_close(comb.float().sum(-2), torch.ones_like(comb[..., 0, :]).float(), rtol=0, atol=2e-2)


def coefficient_ranges(arguments, outputs):
    pre, post, comb = outputs
    assert pre.dtype == post.dtype == comb.dtype == torch.float32
    assert ((pre > 0) & (pre <= 1 + 2e-6)).all() and ((post >= 0) & (post <= 2)).all()
    columns_sum_to_one(comb)


def streams_are_copies(arguments, outputs):
    assert all(torch.equal(stream, arguments["x"]) for stream in outputs[0].unbind(-2))


def floor(forward, backward):
    """A floor from the rows of width d that each direction moves per token, as functions of the streams."""

    def bytes_moved(tokens, itemsize, streams, width):
        row = tokens * width * itemsize
        return forward(streams) * row, (forward(streams) + backward(streams)) * row

    return bytes_moved


def recompute_floor(tokens, itemsize, streams, width, layers):
    return (streams + layers * (streams + 2)) * tokens * width * itemsize, None


CASES = [
    Case.of(
        "mhc_expand",
        SIZES,
        EXAMPLE,
        per_token=("x",),
        invariants=streams_are_copies,
        refused=(("streams", 0), ("streams", 2.0)),
        shapes=SHAPES,
        floor=floor(lambda n: n + 1, lambda n: n + 1),
    ),
    Case.of(
        "mhc_sinkhorn",
        st.fixed_dictionaries({"streams": STREAMS, "iters": ITERS}),
        {"streams": 4, "iters": 3},
        per_token=("logits",),
        invariants=lambda arguments, outputs: columns_sum_to_one(outputs[0]),
        refused=(("iters", 0), ("eps", -1e-6)),
        shapes=[Shape(8192, {"streams": 4, "iters": 20}, torch.float32)],
        floor=lambda tokens, itemsize, streams, iters: tuple(k * tokens * streams**2 * itemsize for k in (2, 5)),
    ),
    Case.of(
        "mhc_coefficients",
        SIZES_AND_ITERS,
        EXAMPLE | {"iters": 3},
        per_token=("x",),
        invariants=coefficient_ranges,
        refused=(*BAD_SETTINGS, ("sinkhorn_iters", 0)),
        shapes=SHAPES,
        floor=floor(lambda n: n, lambda n: 2 * n),
    ),
    Case.of(
        "mhc_pre_apply_mix",
        SIZES,
        EXAMPLE,
        per_token=("x", "pre"),
        shapes=SHAPES,
        floor=floor(lambda n: n + 1, lambda n: 2 * n + 1),
    ),
    Case.of(
        "mhc_post",
        SIZES,
        EXAMPLE,
        per_token=("y", "x", "post", "comb"),
        shapes=SHAPES,
        floor=floor(lambda n: 2 * n + 1, lambda n: 3 * n + 2),
    ),
    Case.of(
        "mhc_head",
        SIZES,
        EXAMPLE,
        per_token=("x",),
        refused=BAD_SETTINGS,
        shapes=SHAPES,
        floor=floor(lambda n: n + 1, lambda n: 2 * n + 1),
    ),
    Case.of(
        "mhc_block",
        st.fixed_dictionaries({"streams": STREAMS, "width": WIDTHS, "iters": ITERS, "sublayer": st.just(torch.sin)}),
        EXAMPLE | {"iters": 3, "sublayer": torch.sin},
        per_token=("x",),
        refused=(*BAD_SETTINGS, ("sinkhorn_iters", 0), ("sublayer", None)),
        shapes=[*SHAPES, Shape(8192, {"streams": 4, "width": 7168})],
        floor=floor(lambda n: 3 * n + 2, lambda n: 5 * n + 3),
        headline=True,
        decoding_tokens=(1, 32),
    ),
    Case.of(
        "mhc_stack",
        st.fixed_dictionaries(
            {
                "streams": st.sampled_from([4, 2, 3]),
                "width": st.sampled_from([72, 3, 129]),
                "blocks": st.integers(2, 3),
                "single_pass": st.booleans(),
                "recompute": st.sampled_from([None, 2, 3]),
                "iters": st.just(3),
            }
        ),
        {"streams": 4, "width": 72, "blocks": 2, "single_pass": True, "recompute": 2, "iters": 3},
        per_token=("x", "pre"),
        refused=(*BAD_SETTINGS, ("recompute", 0), ("fns", []), ("scales", [None]), ("sublayers", torch.sin)),
        # It has every kernel with a matrix product, and these are the extremes of their shared memory.
        variants=[
            Variant(),
            Variant("float32", dtype=torch.float32, slow=True),
            Variant("8 streams", {"streams": 8, "width": 72}, torch.float16, slow=True),
        ],
    ),
    Case.of(
        "mhc_multilayer_recompute",
        st.fixed_dictionaries(
            {"streams": STREAMS, "width": WIDTHS, "layers": st.integers(1, 2), "last_post": st.booleans()}
        ),
        {"streams": 4, "width": 72},
        per_token=RECOMPUTE_ARGUMENTS,
        refused=(("pre_mixes", []), ("post_mixes", []), ("comb_mixes", []), ("layer_outputs", [None, None])),
        shapes=[Shape(8192, {"streams": 4, "width": width, "layers": 10}) for width in (4096, 7168)],
        # Its layers are unrolled, and ten are long to compile.
        variants=[Variant(quicker_sizes={"layers": 2})],
        floor=recompute_floor,
    ),
]
