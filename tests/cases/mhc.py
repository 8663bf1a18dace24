import torch
from hypothesis import strategies as st

from tests.cases.case import STREAMS, WIDTHS, Case, Shape

SIZES = st.fixed_dictionaries({"streams": STREAMS, "width": WIDTHS})
ITERS = st.sampled_from([1, 3, 20])
SIZES_AND_ITERS = st.fixed_dictionaries({"streams": STREAMS, "width": WIDTHS, "iters": ITERS})
EXAMPLE = {"streams": 4, "width": 72}
SHAPES = [Shape(8192, {"streams": 4, "width": 4096})]
PARAMETERS = ("x", "fn", "scale", "base")
BAD_SETTINGS = (("eps", -1.0), ("eps", float("nan")), ("norm_eps", "small"))


def projection_inputs(make, streams, width, rows, scales):
    # Logits of about unit size, so that every coefficient depends on the token.
    return {
        "x": make.activation(streams, width),
        "fn": make.normal(rows, streams * width, std=(streams * width) ** -0.5),
        "scale": make.uniform(scales, low=0.5, high=1.5),
        "base": make.normal(rows, std=0.5),
    }


def coefficient_inputs(make, streams, width, iters=20):
    return projection_inputs(make, streams, width, streams * (streams + 2), 3) | {"sinkhorn_iters": iters}


def identity(x):
    return x


def block_inputs(make, sublayer=identity, **sizes):
    return coefficient_inputs(make, **sizes) | {"sublayer": sublayer}


def post_inputs(make, streams, width):
    return {
        "x": make.activation(streams, width),
        "y": make.activation(width),
        "post": make.uniform(*make.lead, streams, high=2.0),
        "comb": make.uniform(*make.lead, streams, streams),
    }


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


CASES = [
    Case(
        "mhc_expand",
        lambda make, streams, width: {"x": make.activation(width), "streams": streams},
        SIZES,
        EXAMPLE,
        per_token=("x",),
        differentiable=("x",),
        invariants=streams_are_copies,
        refused=(("streams", 0), ("streams", 2.0)),
        shapes=SHAPES,
        floor=floor(lambda n: n + 1, lambda n: n + 1),
    ),
    Case(
        "mhc_sinkhorn",
        lambda make, streams, iters: {"logits": make.activation(streams, streams), "iters": iters},
        st.fixed_dictionaries({"streams": STREAMS, "iters": ITERS}),
        {"streams": 4, "iters": 3},
        per_token=("logits",),
        differentiable=("logits",),
        invariants=lambda arguments, outputs: columns_sum_to_one(outputs[0]),
        refused=(("iters", 0), ("eps", -1e-6)),
        shapes=[Shape(8192, {"streams": 4, "iters": 20}, torch.float32)],
        floor=lambda tokens, itemsize, streams, iters: tuple(k * tokens * streams**2 * itemsize for k in (2, 5)),
    ),
    Case(
        "mhc_coefficients",
        coefficient_inputs,
        SIZES_AND_ITERS,
        EXAMPLE | {"iters": 3},
        per_token=("x",),
        differentiable=PARAMETERS,
        invariants=coefficient_ranges,
        refused=(*BAD_SETTINGS, ("sinkhorn_iters", 0)),
        tf32=True,
        shapes=SHAPES,
        floor=floor(lambda n: n, lambda n: 2 * n),
    ),
    Case(
        "mhc_pre_apply_mix",
        lambda make, streams, width: {"x": make.activation(streams, width), "pre": make.uniform(*make.lead, streams)},
        SIZES,
        EXAMPLE,
        per_token=("x", "pre"),
        differentiable=("x", "pre"),
        shapes=SHAPES,
        floor=floor(lambda n: n + 1, lambda n: 2 * n + 1),
    ),
    Case(
        "mhc_post",
        post_inputs,
        SIZES,
        EXAMPLE,
        per_token=("y", "x", "post", "comb"),
        differentiable=("y", "x", "post", "comb"),
        shapes=SHAPES,
        floor=floor(lambda n: 2 * n + 1, lambda n: 3 * n + 2),
    ),
    Case(
        "mhc_head",
        lambda make, streams, width: projection_inputs(make, streams, width, streams, 1),
        SIZES,
        EXAMPLE,
        per_token=("x",),
        differentiable=PARAMETERS,
        refused=BAD_SETTINGS,
        tf32=True,
        shapes=SHAPES,
        floor=floor(lambda n: n + 1, lambda n: 2 * n + 1),
    ),
    Case(
        "mhc_block",
        block_inputs,
        st.fixed_dictionaries({"streams": STREAMS, "width": WIDTHS, "iters": ITERS, "sublayer": st.just(torch.sin)}),
        EXAMPLE | {"iters": 3, "sublayer": torch.sin},
        per_token=("x",),
        differentiable=PARAMETERS,
        refused=(*BAD_SETTINGS, ("sinkhorn_iters", 0), ("sublayer", None)),
        tf32=True,
        shapes=[*SHAPES, Shape(8192, {"streams": 4, "width": 7168})],
        floor=floor(lambda n: 3 * n + 2, lambda n: 5 * n + 3),
    ),
]
