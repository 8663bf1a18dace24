"""Cases of Engram's hash, lookup, gate and convolution."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from nnkit._checks import FP8
from nnkit._diagnose.accuracy import Deviation, exceptions, of_form
from nnkit._diagnose.case import MODEL_WIDTH, ODD_WIDTH, Arguments, Case, Maker
from nnkit.functional.engram import conv as eager_conv
from nnkit.functional.engram import hash as eager_hash
from nnkit.functional.engram import lookup as eager_lookup
from nnkit.functional.engram.gate import gate_statistics
from nnkit.ops.engram.conv import engram_conv
from nnkit.ops.engram.hash import engram_rows
from nnkit.ops.engram.lookup import engram_lookup

VOCABULARY = 129280
V41 = {"layers": 2, "max_ngram": 4, "heads": 8}


def hash_inputs(make: Maker, layers: int, max_ngram: int, heads: int) -> Arguments:
    sizes = make.integers(layers, (max_ngram - 1) * heads, low=1, high=2**23)
    return {
        "ngram_token_ids": make.integers(*make.lead, max_ngram, high=VOCABULARY).int(),
        # Large enough for some products to wrap around.
        "multipliers": make.integers(layers, max_ngram, high=2**48),
        "vocab_sizes": sizes.view(layers, max_ngram - 1, heads).int(),
        "offsets": eager_hash.engram_offsets(sizes.view(layers, max_ngram - 1, heads)),
    }


def sequence_inputs(
    make: Maker,
    length: int,
    mapped: bool = False,
    masked: bool = False,
    packed: bool = False,
    cached: bool = False,
    **sizes: int,
) -> Arguments:
    arguments = hash_inputs(make, **sizes)
    del arguments["ngram_token_ids"]
    tokens = (*make.lead, length)
    arguments = {"input_ids": make.integers(*tokens, high=50), **arguments, "vocab_size": 50, "pad_id": 2}
    if mapped:
        arguments["token_map"] = make.integers(50, high=VOCABULARY)
    if masked:
        arguments["mask"] = make.uniform(*tokens) < 0.8
    if packed:
        arguments["document_ids"] = (make.uniform(*tokens) < 0.3).cumsum(-1) % 2
    if cached:
        arguments["history"] = make.integers(*make.lead, sizes["max_ngram"] - 1, 1, low=-8, high=50).clamp_min(-1)
        arguments["last_document"] = make.integers(*make.lead, high=2)
    return arguments


def lookup_inputs(make: Maker, columns: int, num_rows: int, row_width: int) -> Arguments:
    rows = make.integers(*make.lead, columns, high=num_rows).int()
    return {"rows": rows, "table": make.normal(num_rows, row_width, dtype=make.dtype)}


def fp8_inputs(make: Maker, columns: int, num_rows: int, row_width: int) -> Arguments:
    """Any bytes, so that the results include subnormals, infinities and NaN."""
    return {
        "rows": make.integers(*make.lead, columns, high=num_rows).int(),
        "codes": make.integers(num_rows, row_width, high=256).byte(),
        "scales": make.integers(num_rows, row_width // eager_lookup.SCALE_GROUP, high=256).byte(),
    }


def in_bytes(lookup: Callable[..., Tensor], rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return lookup(rows, codes.view(FP8), scales)


def decodes_exactly(arguments: Arguments, outputs: list[Tensor]) -> Iterator[Deviation]:
    (ours,), exact = outputs, in_bytes(eager_lookup.engram_lookup, **arguments)
    yield (form := of_form("output 0", ours, exact.shape, exact.dtype))
    if form.ok:
        yield exceptions("output 0, unequal elements", (ours == exact) | (ours.isnan() & exact.isnan()))


def gate_inputs(
    make: Maker, streams: int, width: int, masked: bool = False, weight_dtype: torch.dtype | None = None
) -> Arguments:
    arguments = {
        "x": make.activation(streams, width),
        "kv": make.activation((streams + 1) * width),
        "weight_hidden": make.normal(streams, width, dtype=weight_dtype or make.dtype),
        "weight_embed": make.normal(streams, width, dtype=weight_dtype or make.dtype),
    }
    return arguments | ({"mask": make.uniform(*make.lead) < 0.7} if masked else {})


def conv_inputs(
    make: Maker,
    streams: int,
    width: int,
    dilation: int,
    masked: bool = False,
    documents: bool = False,
    cached: bool = False,
    weight_dtype: torch.dtype | None = None,
) -> Arguments:
    """The last leading dimension is the sequence. A batch of one comes before them all, so that there is one."""
    arguments = gate_inputs(make, streams, width, masked, weight_dtype)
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


def statistics(arguments: Arguments, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The definition's dot, gate, rstd of x and rstd of the keys."""
    x, kv, hidden, embed = (arguments[name].detach().to(dtype) for name in ("x", "kv", "weight_hidden", "weight_embed"))
    keys = kv[..., : -x.shape[-1]].unflatten(-1, x.shape[-2:])
    return gate_statistics(x, keys, hidden * embed, 1e-6, 1e-20)


def away_from_the_cusp(arguments: Arguments) -> Tensor:
    # The gate's slope has a factor 1/√|z|, which magnifies summation noise near 0.
    dot, _, rstd_x, rstd_key = statistics(arguments, torch.float64)
    return ((dot * rstd_x * rstd_key).abs() * arguments["x"].shape[-1] ** -0.5 >= 1e-2).all(-1)


def window_away_from_the_cusp(arguments: Arguments) -> Tensor:
    # A token's gate also gets a gradient from the three tokens that see it.
    own = away_from_the_cusp(arguments)
    steady = own.clone()
    for back in (1, 2, 3):
        distance = back * arguments["dilation"]
        steady[..., distance:] &= own[..., :-distance]
    return steady


ODD_HASH = {"layers": 3, "max_ngram": 3, "heads": 5}
ODD, ALIGNED = {"streams": 3, "width": ODD_WIDTH, "masked": True}, {"streams": 4, "width": MODEL_WIDTH}
GATE_INPUTS = ("x", "kv", "weight_hidden", "weight_embed")

CASES = [
    Case("engram_hash", hash_inputs, ODD_HASH, V41, integer=True),
    Case(
        "engram_rows",
        sequence_inputs,
        ODD_HASH | {"length": 5, "mapped": True, "masked": True, "packed": True, "cached": True},
        V41 | {"length": 64, "mapped": True},
        integer=True,
        private=(engram_rows, eager_hash.engram_rows),
        known_as="NgramHash",
    ),
    Case(
        "engram_lookup",
        lookup_inputs,
        {"columns": 3, "num_rows": 11, "row_width": 73},
        {"columns": 24, "num_rows": 4096, "row_width": 256},
        differentiable=("table",),
        private=(engram_lookup, eager_lookup.engram_lookup),
        known_as="Engram.lookup",
    ),
    Case("engram_gate", gate_inputs, ODD, ALIGNED, differentiable=GATE_INPUTS, steady=away_from_the_cusp),
    Case(
        "engram_conv",
        conv_inputs,
        ODD | {"dilation": 2, "documents": True, "cached": True},
        ALIGNED | {"dilation": 3},
        differentiable=(*GATE_INPUTS, "norm_weight", "weight"),
        steady=window_away_from_the_cusp,
        private=(engram_conv, eager_conv.engram_conv),
        known_as="Engram.conv",
    ),
]

FP8_LOOKUP = Case(
    "engram_lookup",
    fp8_inputs,
    {"columns": 3, "num_rows": 211, "row_width": 96},
    {"columns": 24, "num_rows": 4096, "row_width": 256},
    integer=True,
    compare=decodes_exactly,
    private=(partial(in_bytes, engram_lookup), partial(in_bytes, eager_lookup.engram_lookup)),
    known_as="Engram.fp8",
)
