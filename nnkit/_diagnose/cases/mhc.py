"""Cases of the mHC ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnkit._diagnose.case import MODEL_WIDTH, ODD_WIDTH, Arguments, Case, Maker


def expand_inputs(make: Maker, streams: int, width: int) -> Arguments:
    return {"x": make.activation(width), "streams": streams}


def sinkhorn_inputs(make: Maker, streams: int, iters: int) -> Arguments:
    return {"logits": make.activation(streams, streams), "iters": iters}


def projection_inputs(make: Maker, streams: int, width: int, rows: int, scales: int) -> Arguments:
    # Logits of about unit size, so that every coefficient depends on the token.
    return {
        "x": make.activation(streams, width),
        "fn": make.normal(rows, streams * width, std=(streams * width) ** -0.5),
        "scale": make.uniform(scales, low=0.5, high=1.5),
        "base": make.normal(rows, std=0.5),
    }


def coefficient_inputs(make: Maker, streams: int, width: int, iters: int = 20) -> Arguments:
    return projection_inputs(make, streams, width, streams * (streams + 2), 3) | {"sinkhorn_iters": iters}


def head_inputs(make: Maker, streams: int, width: int) -> Arguments:
    return projection_inputs(make, streams, width, streams, 1)


def identity(x: Tensor) -> Tensor:
    return x


def block_inputs(make: Maker, sublayer: Callable[[Tensor], Tensor] = identity, **sizes: Any) -> Arguments:
    return coefficient_inputs(make, **sizes) | {"sublayer": sublayer}


def mix_inputs(make: Maker, streams: int, width: int) -> Arguments:
    return {"x": make.activation(streams, width), "pre": make.uniform(*make.lead, streams)}


def post_inputs(make: Maker, streams: int, width: int) -> Arguments:
    return {
        "x": make.activation(streams, width),
        "y": make.activation(width),
        "post": make.uniform(*make.lead, streams, high=2.0),
        "comb": make.uniform(*make.lead, streams, streams),
    }


def stack_inputs(
    make: Maker,
    streams: int,
    width: int,
    blocks: int = 3,
    single_pass: bool = False,
    recompute: int | None = None,
    iters: int = 20,
) -> Arguments:
    each = [coefficient_inputs(make, streams, width) for _ in range(blocks)]
    return {
        "x": each[0]["x"],
        **{f"{name}s": [block[name] for block in each] for name in ("fn", "scale", "base")},
        "sublayers": [torch.sin] * blocks,
        "sinkhorn_iters": iters,
        "pre": make.uniform(*make.lead, streams) if single_pass else None,
        "recompute": recompute,
    }


def recompute_inputs(make: Maker, streams: int, width: int, layers: int = 2, last_post: bool = True) -> Arguments:
    # Each unused `x` goes at once: at full size, they would take tens of GB.
    unused: Arguments = {"x": None}
    updates = [post_inputs(make, streams, width) | unused for _ in range(layers - 1 + last_post)]
    return {
        "x": make.activation(streams, width),
        "pre_mixes": [make.uniform(*make.lead, streams) for _ in range(layers)],
        "layer_outputs": [update["y"] for update in updates],
        "post_mixes": [update["post"] for update in updates],
        # Columns that sum to about 1 keep the streams' size through many layers.
        "comb_mixes": [update["comb"] * (2 / streams) for update in updates],
    }


ODD: Arguments = {"streams": 3, "width": ODD_WIDTH}
ALIGNED: Arguments = {"streams": 4, "width": MODEL_WIDTH}
FEW_ROUNDS, SINE = {"iters": 3}, {"sublayer": torch.sin}
PARAMETERS = ("x", "fn", "scale", "base")
RECOMPUTE_ARGUMENTS = ("x", "pre_mixes", "layer_outputs", "post_mixes", "comb_mixes")

CASES = [
    Case("mhc_expand", expand_inputs, ODD, ALIGNED, ("x",)),
    Case("mhc_sinkhorn", sinkhorn_inputs, {"streams": 3} | FEW_ROUNDS, {"streams": 4, "iters": 20}, ("logits",)),
    Case("mhc_coefficients", coefficient_inputs, ODD | FEW_ROUNDS, ALIGNED, PARAMETERS, tf32=True),
    Case("mhc_pre_apply_mix", mix_inputs, ODD, ALIGNED, ("x", "pre")),
    Case("mhc_post", post_inputs, ODD, ALIGNED, ("y", "x", "post", "comb")),
    Case("mhc_head", head_inputs, ODD, ALIGNED, PARAMETERS, tf32=True),
    Case("mhc_block", block_inputs, ODD | FEW_ROUNDS | SINE, ALIGNED | SINE, PARAMETERS, tf32=True),
    Case(
        "mhc_stack",
        stack_inputs,
        ODD | FEW_ROUNDS | {"blocks": 2, "single_pass": True, "recompute": 2},
        ALIGNED | {"blocks": 2},
        ("x", "fns", "scales", "bases", "pre"),
        tf32=True,
    ),
    Case("mhc_multilayer_recompute", recompute_inputs, ODD, ALIGNED, RECOMPUTE_ARGUMENTS),
]
